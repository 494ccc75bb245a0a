"""diffusers' UNet, with its weights under the WebUI's names."""

import re

from diffusers import UNet2DConditionModel

from trt_ext.reference.torch_unet import randomise

_RENAMES = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "class_embedding.linear_1": "label_emb.0.0",
    "class_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_RESIDUAL = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}


def _rename(name, unet):
    layer, _, end = name.rpartition(".")
    if layer in _RENAMES:
        return f"{_RENAMES[layer]}.{end}"
    side, level, kind, index, rest = re.match(
        r"(\w+?)_blocks?\.(?:(\d)\.)?(\w+)\.(\d)\.(.*)", layer
    ).groups()
    index, per_level = int(index), unet.config.layers_per_block + 1
    rest = _RESIDUAL[rest] if kind == "resnets" else rest
    if side == "mid":
        place = f"middle_block.{2 * index + (kind == 'attentions')}"
    elif kind == "downsamplers":
        place, rest = f"input_blocks.{(int(level) + 1) * per_level}.0", "op"
    elif kind == "upsamplers":
        position = 1 + hasattr(unet.up_blocks[int(level)], "attentions")
        place = f"output_blocks.{(int(level) + 1) * per_level - 1}.{position}"
    else:
        number = int(level) * per_level + index + (side == "down")
        place = (
            f"{'in' if side == 'down' else 'out'}put_blocks.{number}.{int(kind == 'attentions')}"
        )
    return f"{place}.{rest}.{end}"


def make(attention, label=None, **config):
    """`attention` says which resolutions have transformers."""
    names = [("CrossAttn" if level else "") + "{}Block2D" for level in attention]
    if label:
        config |= {"class_embed_type": "projection", "projection_class_embeddings_input_dim": label}
    unet = UNet2DConditionModel(
        down_block_types=[name.format("Down") for name in names],
        up_block_types=[name.format("Up") for name in reversed(names)],
        **config,
    )
    return randomise(unet), {_rename(k, unet): v for k, v in unet.state_dict().items()}

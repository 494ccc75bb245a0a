"""What the makers of models for the WebUI and for its forks share. A host's Python imports it."""

import re

import torch
from safetensors.torch import save_file

from trt_ext.reference.torch_unet import randomise


def seeded(make, full, seed=0):
    """Skips torch's own initialisation, which takes a minute at full size."""
    with torch.device("meta"):
        module = make().to(torch.float16 if full else torch.float32)
    device = "cuda" if full and torch.cuda.is_available() else "cpu"
    return randomise(module.to_empty(device=device), seed)


def save_half(state, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({k: (v.half() if v.is_floating_point() else v).cpu() for k, v in state.items()}, path)
    return path


def save_checkpoint(parts, data, name):
    """`parts` has each module under its prefix in the file."""
    parts["first_stage_model.quant_conv"].bias[4:] = -30  # the encoder's own noise is not seeded
    state = {f"{path}.{k}": v for path, part in parts.items() for k, v in part.state_dict().items()}
    return save_half(state, data / "models" / "Stable-diffusion" / f"{name}.safetensors")


def save_loras(data, unet, clip, prefix, open_clip_width=None):
    """One file of each type that the WebUI knows, or with a prefix, of the first two."""

    def r(*shape, scale=0.15):
        return torch.randn(*shape) * scale

    def low_rank(w):
        down = r(4, *w.shape[1:], scale=w[0].numel() ** -0.5)
        return {"lora_down.weight": down, "lora_up.weight": r(len(w), 4, *[1] * (w.dim() - 2))}

    def flat(w):
        return w[0].numel()

    kinds = {
        "lora": lambda w: w.dim() == 2 and low_rank(w),
        "locon": lambda w: w.dim() > 1 and low_rank(w),
        "dora": lambda w: w.dim() > 1
        and {**low_rank(w), "dora_scale": torch.full((1, w.shape[1], *[1] * (w.dim() - 2)), 0.5)},
        "loha": lambda w: w.dim() > 1
        and {f"hada_w{i}_{p}": r(*s) * 1.5 for i in "12" for p, s in (("a", (len(w), 4)), ("b", (4, flat(w))))},
        "lokr": lambda w: w.dim() > 1
        and {"lokr_w1": r(2, 2), "lokr_w2": r(len(w) // 2, w.shape[1] // 2, *w.shape[2:])},
        "ia3": lambda w: w.dim() == 2 and {"weight": r(len(w), scale=0.5), "on_input": torch.tensor(0)},
        "full": lambda w: w.dim() > 1 and {"diff": r(*w.shape, scale=0.02)},
        "norm": lambda w: w.dim() == 1 and {"w_norm": r(len(w)), "b_norm": r(len(w))},
        "glora": lambda w: w.dim() == 2
        and {
            "a1.weight": r(4, flat(w)), "a2.weight": r(flat(w), 4),
            "b1.weight": r(4, flat(w)), "b2.weight": r(len(w), 4), "alpha": torch.tensor(2.0),
        },
        "oft": lambda w: w.dim() > 1 and {"oft_blocks": r(4, len(w) // 4, len(w) // 4, scale=0.03), "alpha": torch.tensor(1.0)},
    }  # fmt: skip
    folder = data / "models" / "Lora"
    folder.mkdir(parents=True, exist_ok=True)
    for kind, make in list(kinds.items())[: 2 if prefix else None]:
        state = {
            "lora_te_text_model_encoder_layers_0_mlp_fc1." + k: v
            for k, v in low_rank(clip.text_model.encoder.layers[0].mlp.fc1.weight).items()
        }
        if open_clip_width:  # OpenCLIP's attention takes the parts of a LoRA together
            for part in ("q", "k", "v", "out"):
                name = f"lora_te2_text_model_encoder_layers_0_self_attn_{part}_proj"
                weight = torch.ones(open_clip_width, open_clip_width)
                state |= {f"{name}.{k}": v for k, v in low_rank(weight).items()}
        for name, module in unet.named_modules():
            weight = getattr(module, "weight", None)
            for part, value in (
                (weight is not None and "_block" in name and make(weight)) or {}
            ).items():
                state[f"lora_unet_{name.replace('.', '_')}.{part}"] = value
        save_file(state, folder / f"{prefix}{kind}.safetensors")


def save_usual_loras(data, name, unet, clip, open_clip=None, rank=32):
    """NAME_style and NAME_subject, which are like the files that kohya's scripts train: in fp16, for
    every layer of the transformers, in the UNet and in the text encoders."""
    prefix = "lora_te1" if open_clip else "lora_te"
    shapes = {
        f"{start}.{path}": layer.weight.shape
        for start, model in (("lora_unet", unet), (prefix, clip))
        for path, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)
        and re.search(r"transformer_blocks|proj_in|proj_out|encoder\.layers", path)
    }
    for i, block in enumerate(open_clip.transformer.resblocks if open_clip else ()):
        wide, width = block.mlp.c_fc.weight.shape
        layers = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
        layers |= {"mlp.fc1": (wide, width), "mlp.fc2": (width, wide)}
        shapes |= {f"lora_te2.text_model.encoder.layers.{i}.{k}": v for k, v in layers.items()}
    for seed, kind in enumerate(("style", "subject")):
        state, generator = {}, torch.Generator().manual_seed(seed)
        for path, (rows, columns, *kernel) in shapes.items():
            key = path.replace(".", "_")
            down = torch.randn(rank, columns, *kernel, generator=generator) * columns**-0.5
            up = torch.randn(rows, rank, *kernel, generator=generator) * 0.2 * rank**-0.5
            state |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
            state[f"{key}.alpha"] = torch.tensor(rank / 2)
        save_half(state, data / "models" / "Lora" / f"{name}_{kind}.safetensors")


def control_lora(control_net, unet):
    """Takes the weights of its blocks from the UNet, and holds a low-rank change to each."""
    state, shared = {"lora_controlnet": torch.zeros(1)}, unet.state_dict()
    for key, weight in control_net.items():
        if key in shared and weight.dim() > 1:
            layer, ones = key.removesuffix(".weight"), [1] * (weight.dim() - 2)
            state[f"{layer}.down"] = weight[:4]
            state[f"{layer}.up"] = torch.randn(len(weight), 4, *ones) * 0.15
        else:
            state[key] = weight
    return state


def ip_adapter(unet, width):
    """For an SD 1 UNet, and image embeddings of that width."""
    state = {
        "image_proj.proj.weight": torch.randn(4 * 768, width) * width**-0.5,
        "image_proj.proj.bias": torch.randn(4 * 768) / 10,
        "image_proj.norm.weight": torch.ones(768),
        "image_proj.norm.bias": torch.randn(768) / 10,
    }
    blocks = (*unet.input_blocks, *unet.output_blocks, unet.middle_block)
    keys = [m for block in blocks for n, m in block.named_modules() if n.endswith("attn2.to_k")]
    for i, layer in enumerate(keys):
        for part in "kv":
            weight = torch.randn(layer.weight.shape) * 768**-0.5
            state[f"ip_adapter.{2 * i + 1}.to_{part}_ip.weight"] = weight
    return state

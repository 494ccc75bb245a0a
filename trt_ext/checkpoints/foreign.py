"""Says what a file is, when it is not a checkpoint that can be converted.

Many kinds of model share parts and names, so a kind is named only on evidence that no other gives.
"""

import re
from collections.abc import Collection

_AGAIN = "Download the model itself again."
_NO_UNET = "which has no UNet. Run it in torch."

_FORMATS = (
    (rb"GGUF", "This is a GGUF file, which engines cannot use. Use a .safetensors version."),
    (
        rb"\x00\x05\x16\x07",
        "This is not a model: macOS keeps another file's attributes in it. It can be deleted.",
    ),
)

_FAILED_DOWNLOADS = (
    (rb"\Z", f"This file is empty. {_AGAIN}"),
    (rb"version https://git-lfs", "This is a Git LFS pointer, not the model. Run `git lfs pull`."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
        f"This is a web page (HTML) saved under a model's name, often a login page. {_AGAIN}",
    ),
    (rb'\s*\{\s*"[ -~]{6}', f"This is a server's JSON reply saved under a model's name. {_AGAIN}"),
)

# Models that have a tensor for each of these patterns.
_BY_LANDMARKS = (
    ([r"joint_blocks\.0\.x_block\.attn\.qkv\.weight"], f"This is an SD3 model, {_NO_UNET}"),
    ([r"double_layers\.0\.attn\.w1q\.weight"], f"This is an AuraFlow model, {_NO_UNET}"),
    (
        # HunyuanVideo and Chroma have the same blocks, and each lacks one of the others.
        [r"double_blocks\.0\.", r"\btxt_in\.weight", r"\btime_in\."],
        f"This is a Flux model, {_NO_UNET}",
    ),
    (
        [r"input_hint_block\.0\.weight|controlnet_cond_embedding\.conv_in\.weight"],
        "This is a ControlNet model. It needs no conversion: use it with a converted checkpoint.",
    ),
    (
        [r"^(unet\.)?conv_in\.weight", r"^(unet\.)?up_blocks\.\d\.attentions\."],
        "This UNet is in the diffusers layout, which the WebUI cannot load. "
        "Use the model's single-file checkpoint.",
    ),
)

# What a larger model can also hold: a tensor matches the first pattern, and all match one of them.
_PARTS = (
    (
        r"lora_(up|down|A|B|unet|te)|[._]lora\.|hada_w1|lokr_w1|oft_(blocks|diag)",
        r"lora|hada_|lokr_|^bundle_emb\.|\.(alpha|diff|diff_b|rescale)$",
        "This is a LoRA. It needs no conversion: use it in a prompt with a converted checkpoint.",
    ),
    (
        r"decoder\.conv_in\.",
        r"^(first_stage_model\.|vae\.)?((en|de)coder|(post_)?quant_conv|loss|model_ema)\.",
        "This is a VAE, not a checkpoint. It needs no conversion.",
    ),
    (
        r"^(emb_params|clip_[lg]$|string_to_param)",
        r"^string_to_token",
        "This is a textual inversion embedding. It needs no conversion.",
    ),
    (
        r"text_model\.",
        r"text_projection|logit_scale",
        "This is a text encoder, not a checkpoint. It needs no conversion.",
    ),
)


def describe_format(head: bytes) -> str | None:
    """For a sound file of another format, from its first bytes."""
    return next((text for pattern, text in _FORMATS if re.match(pattern, head)), None)


def describe_download(head: bytes) -> str | None:
    """For what a download left in place of a model, from its first bytes."""
    return next((text for pattern, text in _FAILED_DOWNLOADS if re.match(pattern, head)), None)


def describe_tensors(names: Collection[str]) -> str:
    def has(pattern: str) -> bool:
        return any(map(re.compile(pattern).search, names))

    for landmarks, text in _BY_LANDMARKS:
        if all(map(has, landmarks)):
            return text
    for landmark, others, text in _PARTS:
        if has(landmark) and all(map(re.compile(f"{landmark}|{others}").search, names)):
            return text
    return "This file holds no Stable Diffusion UNet. Convert an SD 1, SD 2 or SDXL checkpoint."

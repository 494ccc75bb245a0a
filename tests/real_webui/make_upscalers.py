"""Upscalers with seeded weights, as the files of ESRGAN and Real-ESRGAN hold them. Needs only torch.

Each enlarges its input and adds a pattern that depends on every layer, so its picture has the
input's contrast. The defaults are the real models' sizes.
"""

from collections import OrderedDict

import torch

GROWTH = 32  # the channels that each layer of a dense block adds: spandrel reads no other number
# The first layer, a dense block's, the trunk's last, and those after it. "old" numbers these last.
KEYS = {
    "old": ("model.0", "model.1.sub.{}.RDB{}.conv{}.0", None, None, None, None),
    "new": ("conv_first", "body.{}.rdb{}.conv{}", "conv_body", "conv_up{}", "conv_hr", "conv_last"),
    "bsrgan": ("conv_first", "RRDB_trunk.{}.RDB{}.conv{}", "trunk_conv", "upconv{}", "HRconv", "conv_last"),
}  # fmt: skip


def _conv(generator, name, inputs, outputs, gain=1.0):
    weight = torch.randn(outputs, inputs, 3, 3, generator=generator) * gain * (9 * inputs) ** -0.5
    bias = torch.randn(outputs, generator=generator) * 0.01
    return {f"{name}.weight": weight, f"{name}.bias": bias}


def rrdb(keys="old", blocks=23, width=64, scale=4, unshuffle=1, seed=0):
    """`keys` is one of KEYS. Real-ESRGAN's 2× model has `scale=2, unshuffle=2`.

    Spandrel cannot read a file with new keys and only one block.
    """
    generator, state = torch.Generator().manual_seed(seed), OrderedDict()
    first, dense, trunk, up, high, last = KEYS[keys]
    doublings = range(1, (scale * unshuffle).bit_length())
    if keys == "old":
        trunk, ups = f"model.1.sub.{blocks}", [f"model.{3 * i}" for i in doublings]
        high, last = f"model.{3 * len(ups) + 2}", f"model.{3 * len(ups) + 4}"
    else:
        ups = [up.format(i) for i in doublings]

    def add_passing_colours(name, inputs, outputs, stride=1):
        """The first three channels carry the picture."""
        state.update(_conv(generator, name, inputs, outputs))
        weight = state[f"{name}.weight"]
        weight[:3] *= 0.05
        weight[range(3), range(0, 3 * stride, stride), 1, 1] += 1

    add_passing_colours(first, 3 * unshuffle**2, width, stride=unshuffle**2)
    for block in range(blocks):
        for part in (1, 2, 3):
            for i in range(5):
                name, outputs = dense.format(block, part, i + 1), GROWTH if i < 4 else width
                state.update(_conv(generator, name, width + i * GROWTH, outputs))
    # Each block multiplies its input by about 1.2.
    state.update(_conv(generator, trunk, width, width, gain=0.1 * 1.2**-blocks))
    for name in (*ups, high):
        add_passing_colours(name, width, width)
    add_passing_colours(last, width, 3)
    return {"params_ema": state} if keys == "new" else state


def compact(layers=32, width=64, scale=4, seed=0):
    """SRVGGNetCompact, which adds its result to the enlarged input."""
    generator, state = torch.Generator().manual_seed(seed), OrderedDict()
    for i in range(layers + 1):
        state.update(_conv(generator, f"body.{2 * i}", width if i else 3, width, gain=1.35))
        state[f"body.{2 * i + 1}.weight"] = torch.rand(width, generator=generator) / 2
    state.update(_conv(generator, f"body.{2 * layers + 2}", width, 3 * scale**2, gain=0.05))
    return {"params": state}


def save(state, path):
    """In torch's old format, since the WebUI refuses the archives that a newer torch writes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path, _use_new_zipfile_serialization=False)
    return path


def make_upscalers(data, full=False):
    """Writes four models into a data folder, before its host starts. They are tiny unless `full`.

    The host lists them as "old-keys", "new-keys", "R-ESRGAN 4x+" and "R-ESRGAN General 4xV3". The
    last is compact, and is listed only if it is in the setting `realesrgan_enabled_models`.
    """
    size = {} if full else {"blocks": 2, "width": 16}
    new = rrdb("new", seed=1, **size)
    states = {
        "ESRGAN/old-keys": rrdb("old", **size),
        "ESRGAN/new-keys": new,
        "RealESRGAN/RealESRGAN_x4plus": new,
        "RealESRGAN/realesr-general-x4v3": compact() if full else compact(layers=2, width=16),
    }
    for name, state in states.items():
        save(state, data / "models" / f"{name}.pth")

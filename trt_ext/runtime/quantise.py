"""INT8 products: the weights' rounding, which layers bear it, and the same arithmetic in torch.

Each token has a scale of its own, its largest value, which the engines find at each call. So no
value is ever clipped. Each output has a scale too. A few large channels would still leave the
others only a few levels, so each channel is first *smoothed*: its values shrink by a factor, and
its weights grow by it (SmoothQuant, Xiao et al. 2022). The factors need only be roughly right.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..program.shapes import INT8_PEAK, INT8_UNIT
from ..program.tracer import FEW_CHANNELS

MOST_ERROR = 0.04  # of a layer's result, beyond which INT8 harms it; normal values give 0.01
_TRIED_TOKENS = 256
_TINY = 1e-12

Layers = Sequence[Any]  # linear layers or convolutions that read the same input


class Quantised(NamedTuple):
    smoothing: Tensor  # (inputs,), at most 1
    matrix: Tensor  # (outputs, inputs), in int8
    scales: Tensor  # (outputs,)


def _matrix(layers: Layers) -> Tensor:
    """(outputs, inputs) in fp32. A convolution has all its outputs for each tap in turn."""
    weights = torch.cat([layer.weight.detach() for layer in layers]).float()
    return weights.permute(2, 3, 0, 1).flatten(0, 2) if weights.dim() == 4 else weights


def _levels(x: Tensor, axis: int = -1) -> tuple[Tensor, Tensor]:
    """Whole numbers within int8, and the step between them, which is common along the axis."""
    step = x.abs().amax(axis, keepdim=True).clamp(min=_TINY) / INT8_PEAK
    return (x / step).round(), step


def _rounded(x: Tensor, axis: int = -1) -> Tensor:
    return torch.mul(*_levels(x, axis))


def quantise(layers: Layers, smoothing: Tensor) -> Quantised:
    levels, step = _levels(_matrix(layers) / smoothing)
    # An engine's product counts each level as INT8_UNIT, and its tokens' scales are their peaks.
    scales = step[:, 0] / (INT8_PEAK * INT8_UNIT**2)
    return Quantised(smoothing, levels.to(torch.int8).contiguous(), scales.to(smoothing.dtype))


def _smoothing(tokens: Tensor, matrix: Tensor) -> Tensor:
    """Makes each channel's largest value and its largest weight stand out equally."""
    values, weights = tokens.abs().amax(0), matrix.abs().amax(0)
    values = values.clamp(min=values.median() / 4 + _TINY)  # a picture may wake a quiet channel
    factors = (weights.clamp(min=weights.median() / 256 + _TINY) / values).sqrt()
    return (factors / factors.max()).clamp(min=2**-12)


def _error(tokens: Tensor, matrix: Tensor, smoothing: Tensor) -> Tensor:
    tokens = tokens[:: -(-len(tokens) // _TRIED_TOKENS)]
    exact = tokens @ matrix.T
    rounded = _rounded(tokens * smoothing) @ _rounded(matrix / smoothing).T
    return (rounded - exact).norm() / (exact.norm() + _TINY)


@torch.no_grad()
def calibrate(groups: Mapping[str, Layers], probe: Callable[[], object]) -> dict[str, Tensor]:
    """The smoothing of each group that INT8 does not harm. `probe` runs their model in torch."""
    found: dict[str, tuple[Tensor, Tensor]] = {}

    def look(name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        x, matrix = inputs[0], _matrix(groups[name])
        tokens = (x.movedim(1, -1) if layer.weight.dim() == 4 else x).flatten(0, -2).float()
        with torch.autocast(x.device.type, enabled=False):
            smoothing = _smoothing(tokens, matrix).to(layer.weight.dtype)
            found[name] = smoothing, _error(tokens, matrix, smoothing)

    with contextlib.ExitStack() as hooks:
        for name, layers in groups.items():
            hooks.enter_context(layers[0].register_forward_pre_hook(partial(look, name)))
        probe()
    return {name: smoothing for name, (smoothing, error) in found.items() if error <= MOST_ERROR}


def _carries_image(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and (layer.kernel_size == (1, 1) or layer.stride != (1, 1))


@contextlib.contextmanager
def simulated_int8(model: nn.Module, probe: Callable[[], object]) -> Iterator[float]:
    """Has any model's linear layers and convolutions compute as INT8 engines would, in torch.

    Gives the share of their arithmetic that is INT8. As on engines, shortcuts and downsamplers stay
    as they are. So do layers with few channels or no image, which cannot be INT8 and do not count.
    """
    layers: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and min(layer.weight.shape[:2]) > FEW_CHANNELS
    }
    work: dict[str, int] = {}

    def count(name: str, layer: Any, _: object, result: Tensor) -> None:
        if result.dim() > 2:
            work[name] = result.numel() * layer.weight[0].numel()

    def round_input(smoothing: Tensor, layer: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        x, is_conv = inputs[0], layer.weight.dim() == 4
        smoothed = x * (smoothing[:, None, None] if is_conv else smoothing)
        return _rounded(smoothed.float(), 1 if is_conv else -1).to(x.dtype)

    with contextlib.ExitStack() as undo:
        for name, layer in layers.items():
            undo.enter_context(layer.register_forward_hook(partial(count, name)))
        groups = {name: [layer] for name, layer in layers.items() if not _carries_image(layer)}
        smoothings = calibrate(groups, probe)
        undo.close()
        for name in (chosen := smoothings.keys() & work):
            layer, weight = layers[name], layers[name].weight.data
            smoothing, matrix, scales = quantise([layer], smoothings[name])
            matrix = matrix * (scales[:, None] * (INT8_PEAK * INT8_UNIT**2))
            if weight.dim() == 4:
                matrix = matrix.unflatten(0, (*weight.shape[2:], -1)).permute(2, 3, 0, 1)
            undo.callback(setattr, layer.weight, "data", weight)
            layer.weight.data = matrix.contiguous()
            undo.enter_context(layer.register_forward_pre_hook(partial(round_input, smoothing)))
        yield sum(work[name] for name in chosen) / sum(work.values())

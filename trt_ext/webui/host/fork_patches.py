"""Reads the patches that Forge and its relatives pass with each call, as `transformer_options`.

The host's own code applies them. We only work out which modules must run that code.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ...patches.origin import foreign_source
from ...sampling.host import Arguments
from ...sampling.route import Kind, Route, in_torch

Options = Mapping[str, Any]

# What the host notes for patches to read, or applies outside the UNet.
_HARMLESS = {
    *("cond_or_uncond", "cond_mark", "cond_indices", "uncond_indices", "uuids"),
    *("sigmas", "sample_sigmas", "sampling_sigmas", "original_shape", "activations_shape"),
    *("block", "block_index", "transformer_index"),
    *("controlnet_conditioning_modifiers", "controlnet_model_function_wrapper"),
}
_BETWEEN_BLOCKS = {
    *("block_modifiers", "emb_patch"),
    *("input_block_patch", "input_block_patch_after_skip", "output_block_patch"),
}
_IN_STAGES = {
    *("attn1_patch", "attn1_output_patch", "middle_patch", "attn2_patch", "attn2_output_patch"),
}
_ATTENTIONS = ("attn1", "attn2")  # which `patches_replace` can name
_KNOWN = {
    *_BETWEEN_BLOCKS,
    *_IN_STAGES,
    *_ATTENTIONS,
    "block_inner_modifiers",
    "group_norm_wrapper",
}


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def _patches(options: Options) -> dict[str, Any]:
    """By their kind: a function, a list of them, or for an attention a dict of them by place."""
    found: dict[str, Any] = {}
    for key in options.keys() - _HARMLESS:
        value, is_table = options[key], key in ("patches", "patches_replace")
        found |= value if is_table and isinstance(value, dict) else {key: value}
    return {kind: code for kind, code in found.items() if not _is_empty(code)}


def _functions(code: object) -> Sequence[object]:
    if isinstance(code, dict):
        return list(code.values())
    return code if isinstance(code, list) else [code]


def route_of_call(
    options: Options, control: object, others: Options, trusted: tuple[Path, ...]
) -> Route | None:
    """For a call of the UNet that has more than its tensors. `others` are its further arguments."""
    patches = _patches(options)
    given = {name for name, value in others.items() if not _is_empty(value)}
    if unknown := (patches.keys() - _KNOWN) | (given - {"control_model"}):
        cure = "Switch off the extension that sets it to use the engine."
        return in_torch(f"the call has the unknown option {min(unknown)}", cure)
    if patches:
        kind = min(patches)
        code = _functions(patches[kind])[0]
        source = foreign_source(code, trusted) or foreign_source(code, ())  # or the host's file
        return Route(Kind.BLOCKS, f"patched by {source}" if source else f"patched through {kind}")
    return None if _is_empty(control) else Route(Kind.BLOCKS, "ControlNet is in use")


def patched_paths(block: nn.Module, options: Options) -> list[str] | None:
    """Of the modules whose own code applies a patch in this call. None for an unknown patch."""
    patches = _patches(options)
    if patches.keys() <= _BETWEEN_BLOCKS:
        return []
    return list(_paths(block, patches, options.get("block"))) if patches.keys() <= _KNOWN else None


def _paths(block: nn.Module, patches: Options, place: tuple[str, int] | None) -> Iterator[str]:
    if "block_inner_modifiers" in patches:
        yield ""
    for name, layer in block.named_children():
        if "group_norm_wrapper" in patches and "in_layers" in layer._modules:
            yield name
        for index, _ in enumerate(getattr(layer, "transformer_blocks", ())):
            stage = f"{name}.transformer_blocks.{index}"
            if patches.keys() & _IN_STAGES:
                yield stage
            for attention in _ATTENTIONS:
                replaced = patches.get(attention, ())
                if place in replaced or (place and (*place, index) in replaced):
                    yield f"{stage}.{attention}"


def without_options(arguments: Arguments) -> Arguments:
    """A layer's tensors. Before a patch, the host spells out an attention's default sources."""
    args, kwargs = [x for x in arguments[0] if not isinstance(x, dict)], dict(arguments[1])
    for name in ("transformer_options", "output_shape"):
        kwargs.pop(name, None)
    if kwargs.get("value") is kwargs.get("context"):
        kwargs.pop("value", None)
    if args and kwargs.get("context") is args[0]:
        del kwargs["context"]
    return args, kwargs

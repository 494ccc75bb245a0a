"""Networks as JSON. Stored profiles hold this, so the names of classes and fields are fixed."""

import dataclasses
from typing import Any, get_args

from .layers import Layer
from .text import TextLayer
from .unet import Architecture
from .upscalers import Compact, Rrdb
from .vae import DecoderArchitecture, EncoderArchitecture

_NETWORKS = (Architecture, DecoderArchitecture, EncoderArchitecture, TextLayer, Rrdb, Compact)
_KINDS = {kind.__name__: kind for kind in (*_NETWORKS, *get_args(Layer))}


def to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {"kind": type(value).__name__} | {n: to_json(getattr(value, n)) for n in names}
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return _KINDS[value["kind"]](**{k: from_json(v) for k, v in value.items() if k != "kind"})
    return tuple(map(from_json, value)) if isinstance(value, list) else value

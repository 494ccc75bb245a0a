"""Notices a layer whose setting, such as `eps` or `stride`, is not what its program assumes."""

import math
from collections.abc import Mapping

from torch import nn

from ..program.tracer import Assumptions


class SettingsWatch:
    def __init__(self, modules: Mapping[str, nn.Module], assumed: Assumptions) -> None:
        dropouts = {
            path: {"p": 0} if module.training else {"training": False}
            for path, module in modules.items()
            if isinstance(module, nn.Dropout)
        }
        places = [
            (path, vars(modules[path]), name, value)
            for path, settings in {**assumed, **dropouts}.items()
            for name, value in settings.items()
            if path in modules and name in vars(modules[path])
        ]
        self._paths, self._tables, self._names, self._assumed = zip(*places, strict=True)
        self._seen: list[object] = []
        self._changes: dict[str, str] = {}

    def changes(self) -> dict[str, str]:
        """By the path of each layer with another setting, a description."""
        if (now := list(map(dict.get, self._tables, self._names))) != self._seen:
            facts = zip(self._paths, self._names, now, self._assumed, strict=True)
            self._seen, self._changes = (
                now,
                {
                    path: f"a layer's {name} is changed"
                    for path, name, value, assumed in facts
                    if not _is_same(value, assumed)
                },
            )
        return self._changes


def _is_same(value: object, assumed: object) -> bool:
    if isinstance(value, float) and isinstance(assumed, float):
        return math.isclose(value, assumed)
    return value == assumed

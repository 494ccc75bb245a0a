"""Axes for the script X/Y/Z plot."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from modules import scripts

from . import choices, setting_values, switch
from .section import insist
from .unet_option import LABEL


def _confirm_switch(p: Any, values: Sequence[str]) -> None:
    for value in values:
        try:
            setting_values.switch(value)
        except ValueError:
            raise ValueError(f'{LABEL} cannot be {value!r}. Use "on" or "off".') from None


def _confirm(choice: choices.Choice, p: Any, values: Sequence[str]) -> None:
    for value in values:
        if complaint := choices.read({choice.name: value})[1]:
            raise ValueError(complaint)


def add_axes() -> None:
    found = (each.module for each in scripts.scripts_data if Path(each.path).name == "xyz_grid.py")
    if not (grid := next(found, None)):
        return
    axes = [
        grid.AxisOption(
            f"[{LABEL}] On or off",
            str,
            lambda p, value, _: switch.override(p, setting_values.switch(value)),
            confirm=_confirm_switch,
            cost=0.5,  # switching off unloads the engines, so this axis should change rarely
            choices=lambda: ["off", "on"],
        ),
        *(
            grid.AxisOption(
                f"[{LABEL}] {choice.label}",
                str,
                lambda p, value, _, name=choice.name: insist(p, **{name: value}),
                confirm=partial(_confirm, choice),
                choices=partial(list, choice.offered),
            )
            for choice in choices.CHOICES
        ),
    ]
    known = {axis.label for axis in grid.axis_options}
    grid.axis_options += [axis for axis in axes if axis.label not in known]

"""The WebUI's checkpoints, by the names that it lists them under."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from modules import sd_models, shared

from ...checkpoints.checkpoint import find_checkpoints
from ...errors import CheckpointError
from ...networks.unet import Architecture
from .unet_option import host


class Chosen(NamedTuple):
    name: str
    architecture: Architecture


def chosen(name: str = "") -> Chosen:
    """The checkpoint of this name, or the one that is chosen at the top of the page. That need not
    be the loaded one: a refiner stays loaded after its picture."""
    info = sd_models.get_closet_checkpoint_match(name or shared.opts.sd_model_checkpoint or "")
    if info and info.filename != getattr(host().checkpoint_info(), "filename", None):
        return Chosen(info.name, host().file_architecture(Path(info.filename)))
    architecture = host().architecture()  # which says so if there is none
    return Chosen(host().checkpoint(), architecture)


def refresh() -> list[str]:
    """Has the WebUI look at the disk again, as its own button does."""
    sd_models.list_models()
    return list(listed())


def listed() -> dict[str, Path]:
    return {info.name: Path(info.filename) for info in list(sd_models.checkpoints_list.values())}


def named(names: Sequence[str]) -> dict[Path, str]:
    """Only what the WebUI lists can be named, by its name or any of the WebUI's aliases."""
    found, known = {}, listed()
    for name in names:
        alias = sd_models.checkpoint_aliases.get(name)
        if name not in known and not alias:
            raise CheckpointError(f"The WebUI lists no checkpoint {name!r}. Refresh its list.")
        name = name if name in known else alias.name
        found[known[name]] = name
    return found


def everything() -> dict[Path, str]:
    """The models folders as they are now, with files that were added since the list was made."""
    found: dict[Path, str] = {}  # a link is a checkpoint of its own, as in the WebUI's list
    flags = vars(shared.cmd_opts)  # Forge Neo takes several folders
    folders = sd_models.model_path, flags.get("ckpt_dir"), *flags.get("ckpt_dirs", ())
    for folder in map(Path, filter(None, folders)):
        for path in find_checkpoints([folder]) if folder.is_dir() else ():
            found.setdefault(Path(os.path.abspath(path)), str(path.relative_to(folder)))
    for name, path in listed().items():
        found.setdefault(Path(os.path.abspath(path)), name)
    return found


def by_architecture() -> dict[object, list[str]]:
    names: dict[object, list[str]] = defaultdict(list)
    for name, path in listed().items():
        with contextlib.suppress(CheckpointError):
            names[host().file_architecture(path)].append(name)
    return names

"""Where the store is, so that the command line builds into the one that the WebUI reads.

An extension lies in `extensions` in the WebUI's data folder, beside `models`. Only the running
WebUI knows whether --models-dir has put the models elsewhere, so it leaves a note.
"""

import contextlib
import logging
import os
from pathlib import Path

from ..files import replace_bytes

_EXTENSION = Path(__file__).absolute().parents[2]
_NOTE = Path("cache", "trt-ext-models-dir.txt")  # in the data folder

log = logging.getLogger(__name__)


def store_folder(models: Path) -> Path:
    return models / "Unet-trt"


def note_models_folder(data: Path, models: Path) -> None:
    note, models = data / _NOTE, models.absolute()
    try:
        if models != data.absolute() / "models":
            note.parent.mkdir(exist_ok=True)
            replace_bytes(note, os.fsencode(models))
        elif note.exists():
            note.unlink()
    except OSError as error:
        cure = f"On the command line, add --store {store_folder(models)}"
        log.warning("%s cannot be written: %s. %s", note, error.strerror, cure)


def default_store(extension: Path = _EXTENSION) -> Path:
    if extension.parent.name == "extensions":
        data = extension.parents[1]
        with contextlib.suppress(OSError):
            return store_folder(Path(os.fsdecode((data / _NOTE).read_bytes())))
        if (data / "models").is_dir():
            return store_folder(data / "models")
    from platformdirs import user_cache_path  # which a WebUI does not have, or need

    return user_cache_path("trt-ext", appauthor=False)

"""The extension's places in the WebUI's models folder."""

from pathlib import Path

from modules import paths

from ...graph.export_folder import remove_unfinished
from ...store.location import note_models_folder


def onnx_folder() -> Path:
    return Path(paths.models_path, "Unet-onnx")


def prepare(models: Path) -> None:
    """`models` is the folder that holds the store."""
    note_models_folder(Path(paths.data_path), models)
    remove_unfinished(onnx_folder(), subfolders=True)

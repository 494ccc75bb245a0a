"""The folder that ONNX models are saved in: which name an export gets, and its unfinished files."""

import contextlib
import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..checkpoints.stored import read_range
from ..files import check_writable

DATA, MODEL, _LOCK = "data", "model", "lock"  # all that a draft folder holds
_DRAFT_PREFIX = "unfinished-onnx-"
_OLD_DRAFT_PREFIX = ".export-"  # of version 0.2.0


def source_mark(checkpoint: Path) -> str:
    """Tells an export's checkpoint from all others, without giving its path away."""
    path = os.fsencode(os.path.normcase(checkpoint.resolve()))
    return f"trt-ext source {hashlib.sha256(path).hexdigest()[:16]}"


def is_export_of(checkpoint: Path, onnx: Path) -> bool:
    try:  # the mark is the model's `doc_string`, which is stored before the graph
        return source_mark(checkpoint).encode() in read_range(onnx, 0, 128)
    except OSError:
        return False


def own_name(checkpoint: Path, wanted: Path) -> Path:
    """The checkpoint's earlier export, or a free name: a.onnx, a.ckpt.onnx, a.ckpt.2.onnx and on.

    `wanted` may be a twin's export, or one of NVIDIA's extension, which uses the same names.
    """
    stem = wanted.stem + checkpoint.suffix
    numbered = (wanted.with_name(f"{stem}.{number}.onnx") for number in itertools.count(2))
    names = [wanted, wanted.with_name(f"{stem}.onnx")]
    while os.path.lexists(names[-1]):
        names.append(next(numbered))
    own = (name for name in names if is_export_of(checkpoint, name))
    return next(itertools.chain(own, itertools.filterfalse(os.path.lexists, names)))


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """A visible subfolder to write in, whose lock tells a running export from a killed one."""
    from filelock import FileLock  # it imports asyncio, which the WebUI's start must not pay for

    folder.mkdir(parents=True, exist_ok=True)
    check_writable(folder)
    remove_unfinished(folder)
    draft = tempfile.TemporaryDirectory(
        prefix=_DRAFT_PREFIX, dir=folder, ignore_cleanup_errors=True
    )
    with draft, FileLock(Path(draft.name, _LOCK)):
        yield Path(draft.name)


def remove_unfinished(folder: Path, *, subfolders: bool = False) -> None:
    """Removes what killed exports have left, as far as it can."""
    find = folder.rglob if subfolders else folder.glob
    with contextlib.suppress(OSError):
        for prefix in (_DRAFT_PREFIX, _OLD_DRAFT_PREFIX):
            # An export makes its data file only once it has the lock.
            for data in list(find(f"{prefix}????????/{DATA}")):
                _remove_draft(data.parent)


def _remove_draft(draft: Path) -> None:
    from filelock import FileLock

    with contextlib.suppress(OSError):  # which includes the lock's Timeout
        if set(os.listdir(draft)) <= {DATA, MODEL, _LOCK}:
            with FileLock(draft / _LOCK, timeout=0):
                pass
            for file in list(draft.iterdir()):
                file.unlink()
            draft.rmdir()

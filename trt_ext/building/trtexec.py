"""Builds an engine with NVIDIA's own program: `trtexec`, or TensorRT-RTX's `tensorrt_rtx`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends.toolchain import TITLES, Toolchain, how_to_install, shell_line
from ..errors import BuildError
from ..program.program import Piece
from .cures import NAME_THE_PROGRAM

if TYPE_CHECKING:
    import onnx

NAMES = {"rtx": "tensorrt_rtx", "classic": "trtexec"}
FIRST_LINE_SECONDS = 120  # NVIDIA's programs print their command line as they start
_SYSTEMS = {b"MZ": "Windows", b"\x7fELF": "Linux"}  # by a program's first bytes


@dataclass(frozen=True)
class Trtexec:
    path: str
    arguments: tuple[str, ...] = ()
    built: Path | None = None  # a folder of engines that the user has built with it by hand


def split_arguments(text: str) -> tuple[str, ...]:
    """Words and quotes as in a shell, but a backslash is itself, as in a Windows path."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""
    try:
        return tuple(words)
    except ValueError:
        raise BuildError("The extra arguments have a quote that is not closed. Close it.") from None


def _problem(path: str) -> str | None:
    """Why this file cannot be started."""
    if Path(path).suffix.lower() in (".bat", ".cmd"):  # Windows would hand these to a shell
        return "is a script, and not the program's .exe"
    try:
        with open(path, "rb") as file:
            head = file.read(4)
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    here = "Windows" if sys.platform == "win32" else "Linux"
    for start, system in _SYSTEMS.items():
        if head.startswith(start) and system != here:
            return f"is a program for {system}. Take the one from NVIDIA's archive for {here}"
    return None if os.access(path, os.X_OK) else "is not executable. Allow that with chmod +x"


def find_program(toolchain: Toolchain, setting: str = "", arguments: str = "") -> Trtexec:
    """The program that `setting` names or holds, or else the one on PATH, if it suits."""
    if not toolchain.is_tensorrt:
        raise BuildError(
            "trtexec builds for TensorRT, which is not in use. Use the Python builder."
        )
    wanted = NAMES[toolchain.runtime]
    place = os.path.expanduser(setting.strip().strip('"'))
    if not (path := next(filter(os.path.isfile, (place, f"{place}.exe")), "")):
        search = os.pathsep.join((place, os.path.join(place, "bin"))) if place else None
        names = (name + end for name in (wanted, *NAMES.values()) for end in ("", ".exe"))
        # One that cannot run is found too, and last, so that the message can say why.
        found = (shutil.which(name, mode, search) for name in names for mode in (os.X_OK, os.F_OK))
        path = next(filter(None, found), "")
    if not path:
        raise BuildError(
            f"{wanted} was not found {f'at {place}' if place else 'on PATH'}. It comes in NVIDIA's "
            f"{TITLES[toolchain.runtime]} archive. {NAME_THE_PROGRAM}"
        )
    if problem := _problem(path):
        raise BuildError(f"{path} {problem}. {NAME_THE_PROGRAM}")
    needs = "rtx" if NAMES["rtx"] in Path(path).name.lower() else "classic"
    if needs != toolchain.runtime:
        raise BuildError(
            f"{path} builds for {TITLES[needs]}, and {TITLES[toolchain.runtime]} is in use. "
            f"Use the Python builder, or choose {TITLES[needs]} (in the settings, or with "
            f"--tensorrt {needs}) and install it in the program's version. {how_to_install(needs)}"
        )
    return Trtexec(os.path.abspath(path), split_arguments(arguments))


def command(
    program: Trtexec, piece: Piece, toolchain: Toolchain, onnx: Path, target: Path
) -> list[str]:
    gpu, ranges = toolchain.gpu, piece.open_inputs()
    words = [program.path, f"--onnx={onnx}", f"--saveEngine={target}", "--skipInference"]
    for end, flag in enumerate(("min", "opt", "max") if ranges else ()):
        shapes = (f"{name}:{'x'.join(map(str, ends[end]))}" for name, ends in ranges.items())
        words.append(f"--{flag}Shapes={','.join(shapes)}")
    if toolchain.runtime == "classic":
        words += ["--stronglyTyped"] if toolchain.version.startswith("10.") else []
        words += [f"--device={gpu.index}"] if gpu and gpu.index else []
    elif gpu and gpu.capability < (8, 0):
        words.append("--computeCapabilities=75")
    return [*words, *program.arguments]


def library_folder(program: Trtexec) -> Path:
    """NVIDIA's archives have the program in bin, and often its libraries in lib."""
    return Path(program.path).resolve().parent.parent / "lib"


def _start(program: Trtexec, words: list[str], folder: Path) -> "subprocess.Popen[str]":
    name = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
    libraries = os.pathsep.join(filter(None, (os.environ.get(name), str(library_folder(program)))))
    try:
        return subprocess.Popen(
            words,
            cwd=folder,
            env={**os.environ, name: libraries},
            stdin=subprocess.DEVNULL,  # the worker's own holds its orders
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        cause = f"{error.strerror}. It may be damaged, or for another system or processor"
        raise BuildError(f"{program.path} cannot be started: {cause}") from None


def build_with_program(
    program: Trtexec, piece: Piece, model: "onnx.ModelProto", toolchain: Toolchain, draft: Path
) -> bytes:
    """Its files lie beside `draft`."""
    source, target = draft.with_suffix(".onnx"), draft.with_suffix(".engine")
    if program.built and (program.built / target.name).exists():
        return (program.built / target.name).read_bytes()
    source.write_bytes(model.SerializeToString())
    # Relative names, because the program cannot open every path that Python can.
    words = command(program, piece, toolchain, Path(source.name), Path(target.name))
    print(shell_line(words), flush=True)
    errors, line = [], ""
    with _start(program, words, target.parent) as process:
        (silence := threading.Timer(FIRST_LINE_SECONDS, process.kill)).start()
        for line in process.stdout or ():
            silence.cancel()
            print(line, end="", flush=True)
            errors += re.findall(r"\[[EF]\] (?:\[TRT\] )?(.*\S)", line)
        was_stopped = not line and silence.finished.is_set()
        silence.cancel()
    if not process.returncode and target.exists() and target.stat().st_size:
        return target.read_bytes()
    if errors:
        cause = " ".join(errors[:3])
    elif was_stopped:
        cause = f"it said nothing for {FIRST_LINE_SECONDS} seconds, and was stopped"
    elif not line:
        cause = f"it said nothing, and ended with status {process.returncode}"
    elif process.returncode:
        cause = f"it ended with status {process.returncode}. {line.strip()}"
    else:
        cause = f"it wrote no engine. {line.strip()}"
    raise BuildError(f"{Path(program.path).name} failed: {cause.strip()}")

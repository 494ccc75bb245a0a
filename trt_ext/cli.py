"""The command line. Commands that need torch import it themselves, so the others start at once."""

import argparse
import dataclasses
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

from . import __version__
from .backends.gpu import find_gpu
from .backends.toolchain import find_toolchain
from .building.progress import Progress
from .building.trtexec import find_program
from .checkpoints.checkpoint import find_checkpoints, read_checkpoint
from .convert import Adjust, Conversion, Row, export_files, onnx_targets
from .errors import CheckpointError, ProfileError, TrtExtError
from .networks import designs
from .profiles.limits import Footprint, check
from .profiles.presets import customised, preset
from .profiles.profile import BOUNDS, call_shape, parse_ends, parse_memory, parse_size
from .program.shapes import Arithmetic
from .store.inventory import list_entries
from .store.location import default_store
from .store.store import Store

T = TypeVar("T")
Arguments = argparse.Namespace


class Bars(Progress):
    """A progress bar on standard error for each piece of work."""

    _bar: Any = None

    def begin(self, title: str) -> None:
        from tqdm import tqdm

        self.close()
        print(title, file=sys.stderr)
        self._bar = tqdm(total=100, bar_format="{percentage:3.0f}% {bar:24} {elapsed} {desc}")

    def update(self, done: float, phase: str) -> None:
        if self._bar is not None:
            self._bar.set_description_str(phase, refresh=False)
            self._bar.update(round(100 * done) - self._bar.n)
        if done == 1 and phase == "Done":
            self.close()

    def check(self) -> None:
        if self._bar is not None and sys.stderr.isatty():
            self._bar.refresh()  # keeps the clock going through a long phase

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


def _store(arguments: Arguments) -> Store:
    return Store(arguments.store or default_store())


def _adjust(arguments: Arguments) -> Adjust:
    ends = {name: value for name in BOUNDS if (value := getattr(arguments, name))}
    return partial(customised, ends=ends, prefer=arguments.prefer)


def _checkpoints(paths: Sequence[Path]) -> list[Path]:
    if not (found := find_checkpoints(paths)):
        raise CheckpointError(
            f"There is no .safetensors or .ckpt file in {', '.join(map(str, paths))}. "
            "Name a checkpoint, or a folder that holds some."
        )
    return found


def _report(rows: Iterable[Row], as_json: bool) -> int:
    done = []
    for row in rows:
        done.append(row)
        if not as_json:
            details = " ".join(filter(None, (row.architecture, row.reason)))
            print(f"{row.status:8} {row.checkpoint}: {details}", flush=True)
    if as_json:
        print(json.dumps([dataclasses.asdict(row) for row in done], indent=2))
    statuses = {row.status for row in done}
    return int("failed" in statuses or statuses == {"skipped"})


def _conversion(arguments: Arguments, bars: Bars) -> Conversion:
    backend = arguments.backend
    if backend == "auto" and (arguments.tensorrt or arguments.builder == "trtexec"):
        backend = "tensorrt"
    toolchain, program = find_toolchain(backend, arguments.tensorrt), None
    if arguments.builder == "trtexec":
        program = find_program(toolchain, arguments.program, arguments.program_arguments)
    precision: Any = arguments.dtype or ("fp16" if toolchain.is_tensorrt else "fp32")
    facts = _store(arguments), toolchain, precision, _adjust(arguments), program, bars
    return Conversion(*facts, footprint=Footprint(arguments.precision))


def _convert(arguments: Arguments, bars: Bars) -> int:
    rows = _conversion(arguments, bars).convert_files(_checkpoints(arguments.paths))
    return _report(rows, arguments.json)


def _check(arguments: Arguments, bars: Bars) -> int:
    memory = arguments.gpu_memory or ((gpu := find_gpu()) and gpu.memory) or None
    paths, status = _checkpoints([arguments.path]), 0
    for path in paths:
        name = f"{path}: " if paths != [arguments.path] else ""
        try:
            a = read_checkpoint(path).architecture
        except CheckpointError as error:
            print(f"{name}red: {error}")
            status = 1
            continue
        footprint = Footprint(arguments.precision)
        profile = _adjust(arguments)(preset(a, arguments.dtype or "fp16", memory, footprint))
        result = check(a, profile, memory, footprint)
        print(f"{name}{'green' if result.green else 'red'}: {result.message}\n{a.title}; {profile}")
        status |= not result.green
    return status


def _export(arguments: Arguments, bars: Bars) -> int:
    source, output, is_named = arguments.path, arguments.output, False
    if source.is_dir():
        names = {path: path.relative_to(source) for path in _checkpoints([source])}
        targets = onnx_targets(names, output)
    elif output.is_dir():
        targets = onnx_targets({source: Path(source.name)}, output)
    elif output.suffix.lower() in (".safetensors", ".ckpt"):
        raise CheckpointError(
            f"{output} is a checkpoint's name. Give -o a name that ends in .onnx."
        )
    else:
        targets, is_named = {source: output}, True
    return _report(export_files(targets, arguments.dtype, bars, overwrite=is_named), as_json=False)


def _list(arguments: Arguments, bars: Bars) -> int:
    store = _store(arguments)
    rows = list_entries(store)
    if arguments.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
    elif not rows:
        print(f"There are no engines in {store.root.parent}. `trt-ext convert` builds some.")
    for row in () if arguments.json else rows:
        facts = [row.architecture, row.kind, row.sizes, row.precision, row.runtime]
        facts += [f"{row.bytes / 2**20:.1f} MB", f"{row.speed_up}× torch" if row.speed_up else ""]
        print(row.key, "; ".join(filter(None, [*facts, row.stale and f"STALE: {row.stale}"])))
    return 0


def _remove(arguments: Arguments, bars: Bars) -> int:
    store, keys = _store(arguments), arguments.keys
    rows = list_entries(store) if arguments.all or arguments.stale else []
    keys += [row.key for row in rows if arguments.all or (row.stale and row.automatic)]
    for key in dict.fromkeys(keys):
        store.remove(key)
        print(f"Removed {key}")
    if arguments.stale:
        stale = {row.key for row in rows if row.stale}
        for key in store.drop_engines(stale):
            print(f"Removed the engines of {key}, and kept its profile")
    return 0


def _doctor(arguments: Arguments, bars: Bars) -> int:
    from .doctor import report

    print(report(_store(arguments)))
    return 0


def _demo(arguments: Arguments, bars: Bars) -> int:
    from .demo import demo

    demo(bars)
    return 0


def _bench(arguments: Arguments, bars: Bars) -> int:
    from .bench import bench
    from .sampling.standalone import this_machine

    a = {"sd15": designs.SD15, "sdxl": designs.SDXL, "small": designs.SMALL}[arguments.model]
    _, precision, toolchain = this_machine()
    adjust = partial(customised, ends={}, prefer=arguments.size)
    conversion = Conversion(_store(arguments), toolchain, precision, adjust, None, bars)
    profile = conversion.profile(a)
    width, height = profile.width.preferred, profile.height.preferred
    print(f"{a.title} at {width}×{height} with random weights, on {toolchain}:", flush=True)
    print(bench(conversion, a, call_shape(1, width, height), arguments.precision))
    return 0


def _option(parse: Callable[[str], T]) -> Callable[[str], T]:
    def convert(text: str) -> T:
        try:
            return parse(text)
        except ProfileError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _path(text: str) -> Path:
    # Windows leaves a quote at the end of "C:\models\", and expands no ~.
    return Path(text.rstrip('"') if sys.platform == "win32" else text).expanduser()


def _parser() -> argparse.ArgumentParser:
    store, as_json, precision = (argparse.ArgumentParser(add_help=False) for _ in range(3))
    precision.add_argument(
        "--precision",
        type=lambda text: text.lower().replace("-", " "),
        choices=get_args(Arithmetic),
        default="automatic",
        metavar="automatic|exact|fp16-sums|int8",
        help="as in the WebUI's settings; int8 needs more memory",
    )
    profile = argparse.ArgumentParser(add_help=False, parents=[precision])
    store.add_argument("--store", type=_path, metavar="DIR", help="where engines are kept")
    as_json.add_argument("--json", action="store_true", help="print one JSON list")
    group = profile.add_argument_group("profile", "What is left out comes from the preset.")
    for name, (low, high) in BOUNDS.items():
        text = f"a range or one number, within {low}-{high}"
        group.add_argument(f"--{name}", type=_option(parse_ends), metavar="MIN-MAX", help=text)
    group.add_argument("--prefer", type=_option(parse_size), metavar="WxH", help="the usual size")
    group.add_argument(
        "--dtype", choices=("fp16", "fp32"), help="the type of the weights in the WebUI"
    )

    parser = argparse.ArgumentParser(prog="trt-ext", description="TensorRT for Stable Diffusion.")
    parser.add_argument("--version", action="version", version=f"trt-ext {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., int], text: str, *parents: argparse.ArgumentParser) -> Any:
        sub = commands.add_parser(run.__name__[1:], help=text, description=text, parents=parents)
        sub.set_defaults(run=run)
        return sub.add_argument

    command(_demo, "the whole job on a small generated model; needs no files and no GPU")
    add = command(_convert, "build engines for checkpoints or folders", profile, store, as_json)
    add("paths", type=_path, nargs="+", metavar="PATH")
    add("--backend", choices=("auto", "tensorrt", "onnxruntime"), default="auto")
    add("--builder", choices=("python", "trtexec"), default="python")
    add("--tensorrt", choices=("rtx", "classic"), help="the default is RTX, if it is installed")
    add("--program", default="", metavar="PATH", help="trtexec or tensorrt_rtx, if not on PATH")
    add("--program-arguments", default="", metavar="TEXT", help="more arguments for that program")
    add = command(_check, "say whether a profile is green (exit 0) or red (exit 1)", profile)
    add("path", type=_path, metavar="PATH")
    add("--gpu-memory", type=_option(parse_memory), metavar="SIZE", help="such as 8GB")
    add = command(_export, "write a standalone ONNX model with a checkpoint's weights")
    add("path", type=_path, metavar="PATH")
    add("-o", "--output", type=_path, required=True, help="a file, or a folder for a folder")
    add("--dtype", choices=("fp16", "fp32"), default="fp16")
    command(_list, "list the engines in the store", store, as_json)
    add = command(_remove, "remove engines from the store", store)
    add("keys", nargs="*", metavar="KEY", help="as `list` shows it")
    add("--all", action="store_true")
    add("--stale", action="store_true")
    command(_doctor, "print a report to paste into a bug report", store)
    add = command(_bench, "time torch and the engine on this machine", store, precision)
    add("model", choices=("sd15", "sdxl", "small"), nargs="?", default="sd15")
    add("--size", type=_option(parse_size), metavar="WxH")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack a file name's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    parser, bars = _parser(), Bars()
    arguments = parser.parse_args(argv)
    if arguments.run is _remove and not (arguments.keys or arguments.all or arguments.stale):
        parser.error("remove needs a KEY from `trt-ext list`, or --stale, or --all")
    logging.basicConfig(format="%(message)s")
    try:
        status = int(arguments.run(arguments, bars))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as with `| head`. Python would flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (TrtExtError, KeyboardInterrupt) as error:
        bars.close()
        print(str(error) or "Cancelled.", file=sys.stderr)
        return 1

"""Times whole HTTP requests, the upscaler and the VAE, with SD Unet on "None" and on "TensorRT".

SD_WEBUI_DIR, SD_FORGE_DIR or SD_REFORGE_DIR names the host's folder. Each model gets seeded random
weights and its own process of the host. All prepare at once. Then they are timed one after another,
with the card to themselves. A row's `ms` is the best of its `times`.
"""

import argparse
import base64
import io
import json
import os
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from .cases import TOOLCHAIN
from .webui_cases import (
    HOSTS,
    MODELS,
    OTHER_CASES,
    USUAL_CASES,
    Case,
    Model,
    cases,
    host_process,
    plain_case,
)

Row = dict[str, Any]
UNETS = ("None", "TensorRT")


class Results:
    """Writes each row as it comes, in place of the file's row for that host, case and UNet."""

    def __init__(self, path: Path, host: str) -> None:
        self._path, self._host = path, host
        self._lock, self._start = threading.Lock(), time.perf_counter()
        earlier = json.loads(path.read_text(encoding="utf-8")) if path.exists() else []
        self._rows = {(row["host"], row["case"], row["unet"]): row for row in earlier}
        self.has_failure = False

    @contextmanager
    def row(self, model: Model, case: str, unet: str) -> Iterator[Row]:
        """A row to fill in. A failure goes into it, and stops nothing else."""
        row: Row = {"host": self._host, "case": f"{model.name}-{case}", "unet": unet}
        try:
            yield row
        except Exception as error:
            traceback.print_exc()
            row["failure"], self.has_failure = repr(error)[:300], True
        with self._lock:
            print(f"{time.perf_counter() - self._start:4.0f} s", json.dumps(row), flush=True)
            machine = {"runtime": str(TOOLCHAIN), "torch": torch.__version__}
            self._rows[self._host, row["case"], unet] = row | machine
            text = json.dumps(list(self._rows.values()), indent=1)
            self._path.write_text(text + "\n", encoding="utf-8")


@dataclass(frozen=True)
class Outcome:
    ms: float
    file: bytes  # the first picture, as a PNG or as numpy saves it
    route: str | None = None
    MB: int | None = None

    def pixels(self) -> np.ndarray:
        read: Any = Image.open if self.file.startswith(b"\x89PNG") else np.load
        return np.asarray(read(io.BytesIO(self.file))).astype(np.int16)


@dataclass(frozen=True)
class Bench:
    """A running host with its model, and the cases to time in it."""

    process: Any
    model: Model
    cases: list[Case]

    def generate(self, case: Case, unet: str, turn: int = 0, steps: int | None = None) -> Outcome:
        self.process.set(**{"sd_unet": unet, "trt_ext_fast_mode": 1} | case.options)
        body = case.body(turn, steps)
        if case.mode in ("upscale", "decode"):
            output = self.process.data / "picture.npy"
            call = f"result = {case.mode}({str(output)!r}, **{body!r})"
            code = Path(__file__).with_name("in_host.py").read_text(encoding="utf-8")
            return Outcome(**self.process.run(code + call), file=output.read_bytes())
        start = time.perf_counter()
        reply = self.process.post(f"/sdapi/v1/{case.mode}", **body)
        ms = 1000 * (time.perf_counter() - start)
        if "image" in reply:  # Extras
            return Outcome(ms, base64.b64decode(reply["image"]))
        route = json.loads(reply["info"])["extra_generation_params"].get("TensorRT")
        return Outcome(ms, base64.b64decode(reply["images"][0]), route)

    def is_converted(self) -> bool:
        reply = self.process.http.get("/trt-ext/v1/engines")
        return bool(reply.is_success and reply.json())


def convert(bench: Bench, results: Results) -> None:
    """Converts, and waits for every engine that the cases call for."""
    process, model = bench.process, bench.model

    def ask_for_engines() -> None:
        for case in bench.cases:
            if case.warms_up:
                # A failure will show again in the case's own row.
                with suppress(AssertionError):
                    bench.generate(case, "TensorRT", steps=2)

    with results.row(model, "all-engines", "TensorRT") as row, ThreadPoolExecutor() as pool:
        start = time.perf_counter()
        job = pool.submit(process.convert, prefer=f"{model.size}x{model.size}")
        while not job.done() and not bench.is_converted():
            time.sleep(0.25)
        with results.row(model, "first-picture", "TensorRT") as first:
            first["route"] = bench.generate(plain_case(model), "TensorRT").route
            first["seconds"] = round(time.perf_counter() - start, 1)
        ask_for_engines()
        row["message"] = job.result()["message"]
        ask_for_engines()  # now also for the sizes that only the range engine covers
        process.finish_background()
        row["seconds"] = round(time.perf_counter() - start, 1)


def time_case(bench: Bench, case: Case, unet: str) -> tuple[np.ndarray, Row]:
    """The picture of a turn that both UNets take, and the figures."""
    if case.warms_up:
        bench.generate(case, unet, steps=2)
    rounds: list[Outcome] = []
    while len(rounds) < case.rounds or (len(rounds) < 7 and sum(x.ms for x in rounds) < 1000):
        if unet == "TensorRT":
            bench.process.finish_background()
        rounds.append(bench.generate(case, unet, turn=1 + len(rounds)))
    times, last, pixels = [x.ms for x in rounds], rounds[-1], rounds[case.rounds - 1].pixels()
    figures = {"ms": round(min(times), 1), "times": [round(ms) for ms in times]}
    # NaN gives a flat picture, which has no contrast.
    seen = {"route": last.route, "contrast": round(float(pixels[::3, ::3].std()), 1)}
    return pixels, figures | seen | ({} if last.MB is None else {"MB": last.MB})


def measure(bench: Bench, results: Results) -> None:
    """One UNet after the other, since a change between them unloads the engines."""
    in_torch: dict[str, tuple[np.ndarray, Row]] = {}
    for unet in UNETS:
        for case in bench.cases:
            with results.row(bench.model, case.name, unet) as row:
                logged = len(bench.process.log.read_text())
                # Torch does not read our options.
                known = in_torch.get("txt2img") if unet == "None" and case.options else None
                pixels, figures = known or time_case(bench, case, unet)
                row |= figures
                if unet == "None":
                    in_torch[case.name] = pixels, figures
                elif case.name in in_torch:
                    row["distance"] = round(float(abs(pixels - in_torch[case.name][0]).mean()), 3)
                # A host only prints a script's error, and makes the picture without that script.
                _, _, error = bench.process.log.read_text()[logged:].partition("Traceback")
                if error:
                    raise RuntimeError(f"The host printed a traceback {error}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", choices=HOSTS, default="webui")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["sd15", "sdxl"])
    parser.add_argument(
        "--cases", nargs="+", choices=USUAL_CASES + OTHER_CASES, default=USUAL_CASES
    )
    parser.add_argument("--rounds", type=int, default=5, help="the most rounds of a slow case")
    parser.add_argument("--keep", type=Path, help="a folder for models, engines and logs, to reuse")
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).with_name("webui.json"))
    arguments = parser.parse_args()
    if (variable := f"SD_{arguments.host.upper()}_DIR") not in os.environ:
        parser.error(f"Set {variable} to the folder of an installed {HOSTS[arguments.host]}.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    host, results = arguments.host, Results(arguments.output, arguments.host)
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as running:
        folder = (arguments.keep or Path(temporary)).resolve()

        def prepare(model: Model) -> Bench | None:
            ready, start = None, time.perf_counter()
            with results.row(model, "start", "None") as row:
                data = folder / f"{host}-{model.name}"
                process = running.enter_context(host_process(host, model, data))
                chosen = [
                    replace(case, rounds=min(case.rounds, max(1, arguments.rounds)))
                    for case in cases(host, model, process)
                    if case.name in arguments.cases
                ]
                bench = Bench(process, model, chosen)
                # Torch's own start is no part of converting.
                bench.generate(plain_case(model), "None", steps=2)
                ready, row["seconds"] = bench, round(time.perf_counter() - start, 1)
            if ready and not ready.is_converted():
                convert(ready, results)
            return ready

        with ThreadPoolExecutor() as pool:
            benches = list(pool.map(prepare, [MODELS[name] for name in arguments.models]))
        for bench in filter(None, benches):
            measure(bench, results)
    if results.has_failure:
        raise SystemExit(1)


if __name__ == "__main__":
    main()

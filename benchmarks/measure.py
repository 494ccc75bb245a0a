"""Times a system that is ready, and makes its row of results."""

import contextlib
import copy
import gc
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trt_ext.bench import STEPS, like_the_webui
from trt_ext.runtime.measure import distance, timed
from trt_ext.sampling.call import Call
from trt_ext.sampling.standalone import sample

from .cases import DEVICE, Case, module_of, unet_of, vae_of
from .systems import Runner

ROUND_STEPS = 30  # half as many outside the main cases; whole cycles of fast mode 3 and 5


def card_megabytes() -> int | None:
    """What this process holds on the card, by the driver's count."""
    if DEVICE == "cpu":
        return None
    import pynvml

    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return next((p.usedGpuMemory >> 20 for p in processes if p.pid == os.getpid()), None)


def tidy() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def truth(case: Case) -> Tensor | None:
    """The first call's result in fp32, which every system's error is measured from."""
    if case.kind in ("picture", "tiled") or case.happens_once:
        return None
    call = Call(*(None if x is None else x.float() for x in case.call()))  # type: ignore[arg-type]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if case.is_vae:
            return copy.deepcopy(vae_of(case)).float()(case.vae_input().float())
        return copy.deepcopy(module_of(case.model, case.kind)).float()(*call)


def _switches(case: Case, runner: Runner, step: Callable[[], object]) -> dict[str, float]:
    """The first step after the weights have been moved, and after they have been patched."""
    weights, device = list(unet_of(case.model).parameters()), torch.device(DEVICE)
    runner.begin_job()
    runner.make_way()
    unet_of(case.model).cpu()
    tidy()
    unet_of(case.model).to(DEVICE)
    after_checkpoint = timed(step, device)[1]
    step()
    for weight in weights:
        weight.mul_(1)
    return {"checkpoint_switch_ms": after_checkpoint, "lora_switch_ms": timed(step, device)[1]}


class Timing:
    """One runner on one case. `ms` is a step, or a whole VAE call or picture."""

    def __init__(self, case: Case, runner: Runner) -> None:
        self.case, self.runner = case, runner
        self._call, self._vae_input = case.call(), case.vae_input()
        self._rounds: list[float] = []
        self._first: Tensor | None = None
        self._memory: int | None = None

    def _casting(self) -> contextlib.AbstractContextManager[Any]:
        return like_the_webui(self._call.x) if self.runner.autocast else contextlib.nullcontext()

    def _step(self) -> Tensor:
        with self._casting():
            return self.runner.unet(self._call)

    def _sampling(self, steps: int) -> Tensor:
        self.runner.begin_pass(steps)
        with self._casting():
            return sample(self.runner.unet, self._call, steps, self.runner.each_step)

    def _vae(self) -> Tensor:
        return self.runner.vae(self._vae_input)  # the WebUI decodes without autocast

    def _picture(self) -> Tensor:
        self.runner.begin_job()
        latent = self._sampling(STEPS)
        self.runner.end_sampling()
        images = (latent / latent.std()).to(self._call.x.dtype).split(1)
        return torch.cat([self.runner.vae(image) for image in images])

    def _work(self) -> tuple[Callable[[], Tensor], int]:
        """What a round times, and how many of the row's units that is."""
        if self.case.is_vae:
            return self._vae, 1
        if self.case.kind == "picture" or self.case.happens_once:
            return self._picture, 1
        steps = (
            1 if self.case.kind == "tiled" else ROUND_STEPS if self.case.main else ROUND_STEPS // 2
        )
        return (lambda: self._sampling(steps)), steps

    def first_result(self) -> Tensor:
        self.runner.begin_job()
        return (self._vae if self.case.is_vae else self._step)().clone()

    def round(self) -> None:
        work, units = self._work()
        if self.case.happens_once and self._rounds:
            return
        if not self.case.happens_once and not self._rounds:
            self._first = self.first_result()
            if self.case.kind == "picture" or "fast" in self.runner.system:
                work()  # which has more to warm up
            torch.cuda.empty_cache()
        self._rounds.append(timed(work, self._call.x.device)[1] / units)
        if len(self._rounds) == 1:  # before the process's other runners add theirs
            self._memory, self._facts = card_megabytes(), self.runner.facts()

    def row(self, expected: Tensor | None) -> dict[str, Any]:
        case, system = self.case, self.runner.system
        row = {"case": case.name, "system": system, "ms": min(self._rounds), **self._facts}
        row |= {"slowest_ms": max(self._rounds), "peak_mb": self._memory}
        if expected is not None and self._first is not None and "fast" not in system:
            row["error"] = distance(self._first, expected)
        if case.main and system in ("torch", "torch-compile", "trt-ext"):
            row |= _switches(case, self.runner, self._step)
        return row

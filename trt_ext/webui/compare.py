"""Compare on my model: one picture made in torch, and in each way that engines can make it."""

import contextlib
import dataclasses
import random
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from modules import paths, processing, scripts, shared

from ..errors import Cancelled, EngineError
from ..profiles.profile import call_shape
from ..sampling.route import describe, no_engine, outside_profile
from ..store.store import profiles_of
from . import machine
from .host import checkpoints, switch
from .host.choices import FAST_MODES
from .host.infotext import last_routes
from .host.section import Section, insist
from .host.settings import PRECISIONS
from .host.unet_option import hook, host, store
from .jobs import Job

WARM_UP_STEPS = 6  # enough for a trial, for recording, and for fast mode's short step
MOST_WARM_UPS = 4  # each may ask for engines that the next one gets

# By name, the choices of each way. None is torch.
WAYS: dict[str, Mapping[str, Any] | None] = {
    "torch": None,
    **{name: {"precision": name, "fast_mode": 1} for name in PRECISIONS},
    **{f"fast mode {n}": {"precision": "Exact", "fast_mode": n} for n in FAST_MODES},
}


@dataclass(frozen=True)
class Scene:
    """The fields are those of the WebUI's job."""

    prompt: str
    negative_prompt: str
    styles: list[str]
    seed: int
    width: int
    height: int
    steps: int
    cfg_scale: float
    sampler_name: str
    scheduler: str


@dataclass(frozen=True)
class Sample:
    way: str
    image: Any  # PIL's
    infotext: str
    routes: str
    seconds: float


@dataclass
class Comparison:
    caption: str
    samples: list[Sample] = field(default_factory=list)  # torch's first

    def speed_up(self, sample: Sample) -> float:
        return self.samples[0].seconds / sample.seconds

    def difference(self, sample: Sample) -> float:
        """From torch's picture: the root mean square, where 1 is from black to white."""
        ours, torchs = (np.asarray(each.image) / 255 for each in (sample, self.samples[0]))
        return float(np.sqrt(np.mean((ours - torchs) ** 2)))


def compare(scene: Scene) -> Job:
    (name, architecture), toolchain = checkpoints.chosen(), machine.toolchain()
    specs = [e.spec for e in profiles_of(store().entries(), architecture, host().precision())]
    shape = call_shape(1, scene.width, scene.height)
    if route := outside_profile(specs, shape) if specs else no_engine(host().precision()):
        other = " Or set another size in txt2img." if specs else ""
        raise EngineError(f"There is nothing to compare: {route.reason}. {route.cure}{other}")
    if shared.cmd_opts.freeze_settings:
        raise EngineError(
            "Comparing switches SD Unet for a while. Start without --freeze-settings."
        )
    if scene.steps < 1:
        raise EngineError("There are no sampling steps. Set some in txt2img.")
    if scene.seed < 0:
        scene = dataclasses.replace(scene, seed=random.randrange(2**32 - 1))
    caption = (
        f"{architecture.title}, {scene.width}×{scene.height}, {scene.steps} steps of "
        f"{scene.sampler_name}, seed {scene.seed}, {toolchain}"
    )

    def work(job: Job) -> str:
        job.result = comparison = Comparison(caption)
        for way in WAYS:
            job.begin(f"Comparing: {way}")
            comparison.samples.append(_sample(job, scene, way))
            job.update(1, "Done")
        return f"Made the picture in {len(WAYS)} ways."

    return Job(f"Comparing on {name}", work, stages=len(WAYS))


def _sample(job: Job, scene: Scene, way: str) -> Sample:
    """Timed once its engines are built and warm, as they are from a user's second picture on."""
    background, left = hook().router.background, MOST_WARM_UPS
    while True:
        with host().idle(job), _keeping_the_last_prompt():
            job.update(0.1, "Warming up")
            _generate(job, dataclasses.replace(scene, steps=min(scene.steps, WARM_UP_STEPS)), way)
            if not (left := left - 1) or not background.busy:
                job.update(0.4, "Making the picture")
                return _generate(job, scene, way)
        job.update(0.2, "Waiting for its engines, which are being built")
        while background.busy and not job.cancelled.wait(0.1):
            pass


@contextlib.contextmanager
def _keeping_the_last_prompt() -> Iterator[None]:
    """Or the ↙ button would bring back the comparison's last picture, in place of the user's."""
    file = Path(paths.data_path, "params.txt")
    before = file.read_bytes() if file.exists() else None
    try:
        yield
    finally:
        if before is None:
            file.unlink(missing_ok=True)
        else:
            file.write_bytes(before)


class _OnlyScript(Section):
    """The only script of these pictures, so that no other extension has a part in them."""

    filename, args_from, args_to = __file__, 0, 0


def _generate(job: Job, scene: Scene, way: str) -> Sample:
    p = processing.StableDiffusionProcessingTxt2Img(
        **dataclasses.asdict(scene), do_not_save_samples=True, do_not_save_grid=True
    )
    runner = scripts.ScriptRunner()
    runner.scripts = runner.alwayson_scripts = [_OnlyScript()]
    p.scripts, p.script_args = runner, ()
    switch.override(p, is_on=WAYS[way] is not None)
    insist(p, **WAYS[way] or {})
    shared.state.begin(job="trt-ext")
    try:
        with contextlib.closing(p), job.stopped_by(shared.state.interrupt):
            start = time.perf_counter()
            made = processing.process_images(p)
            seconds = time.perf_counter() - start
    except RuntimeError as error:
        if host().is_out_of_memory(error):
            raise EngineError(
                "The card ran out of memory. Set a smaller size in txt2img."
            ) from None
        raise
    finally:
        is_stopped = shared.state.interrupted or shared.state.skipped
        shared.state.end()
        shared.total_tqdm.clear()
    if is_stopped or not made.images:
        raise Cancelled("Cancelled.")
    return Sample(way, made.images[0], made.infotexts[0], describe(last_routes()), seconds)

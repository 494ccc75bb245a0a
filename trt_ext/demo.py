"""The whole job on a small generated model."""

import tempfile
from pathlib import Path

from safetensors.torch import save_file

from .bench import compare
from .building.progress import Progress
from .convert import Conversion
from .errors import EngineError
from .networks.designs import SMALL
from .profiles.profile import call_shape
from .reference.torch_unet import random_unet, randomise
from .runtime.memory import DTYPES
from .sampling.hook import Hook
from .sampling.host import Host, Options
from .sampling.route import Kind
from .sampling.standalone import installed, random_call, this_machine
from .store.store import Store


def demo(progress: Progress) -> None:
    device, precision, toolchain = this_machine()
    unet = random_unet(SMALL, device=device, dtype=DTYPES[precision])
    call = random_call(SMALL, call_shape(1, 256, 256), device, DTYPES[precision])
    host = Host(lambda: unet, lambda: Options(pin=False))

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        paths = [Path(folder, name) for name in ("first.safetensors", "second.safetensors")]
        for seed, path in enumerate(paths):
            weights = random_unet(SMALL, seed).state_dict()
            save_file({f"model.diffusion_model.{k}": v for k, v in weights.items()}, path)
        print(f"Converting two small checkpoints with random weights for {toolchain}.")
        store = Store(Path(folder))
        for row in Conversion(store, toolchain, precision, progress=progress).convert_files(paths):
            if row.status == "failed":
                raise EngineError(row.reason)
            print(f"  {Path(row.checkpoint).name}: {row.architecture}, {row.status}")

        with installed(Hook(store, host)) as hook:
            for title in ("Sampling", "Sampling with the weights overwritten, as a LoRA does"):
                result = compare(unet, hook, call, steps=6)
                print(f"{title}:\n  {result}")
                if (route := result.routes[0]).kind is Kind.TORCH and not route.too_slow:
                    raise EngineError(f"The engine did not run: {route}. Run `trt-ext doctor`.")
                randomise(unet, seed=1)
    print("Done. For the speed of a full-size model on an NVIDIA card, run `trt-ext bench`.")

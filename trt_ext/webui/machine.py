"""The runtime that this WebUI builds and runs engines with, and the profiles that fit its card."""

from modules import devices

from ..backends.gpu import find_gpu
from ..backends.toolchain import Toolchain, card_problem, check_onnx
from ..building.trtexec import Trtexec, find_program
from ..errors import BuildError, EngineError
from ..networks.unet import Architecture
from ..profiles.limits import Check, Footprint, check
from ..profiles.presets import preset
from ..profiles.profile import Profile
from .host import settings
from .host.unet_option import host


def why_on_cpu() -> str | None:
    """Why the WebUI is not on an NVIDIA card, and what to do. None if it is on any card."""
    if devices.device.type != "cpu":
        return None
    if not (gpu := find_gpu()):
        return "No NVIDIA card was found. If there is one, install its driver."
    return card_problem(gpu) or (
        f"The WebUI is not using the {gpu.name}. "
        "Start it without --use-cpu, and with a torch that has CUDA."
    )


def toolchain() -> Toolchain:
    try:
        found = host().toolchain(devices.device)
    except EngineError:
        if find_gpu() and (cause := why_on_cpu()):  # with a card, no CPU runtime was installed
            raise EngineError(cause) from None
        raise
    check_onnx()
    return found


def toolchain_if_any() -> Toolchain | None:
    try:
        return toolchain()
    except EngineError:
        return None


def footprint() -> Footprint:
    return Footprint(settings.saved().precision, host().weight_share())


def preset_for(architecture: Architecture) -> Profile:
    return preset(architecture, host().precision(), toolchain().memory, footprint())


def check_profile(architecture: Architecture, profile: Profile) -> Check:
    return check(architecture, profile, toolchain().memory, footprint())


def program(arguments: str = "") -> Trtexec:
    if arguments.strip() and not settings.may_name_programs():
        raise BuildError(
            "Extra arguments are not allowed in a WebUI that is open to others. "
            "Clear them, or start with --enable-insecure-extension-access."
        )
    return find_program(toolchain(), settings.program(), arguments)

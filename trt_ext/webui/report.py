"""The bug report's lines about the WebUI. Like the rest, they name no user and hold no secret."""

import logging
import re
import sys
from collections.abc import Sequence
from itertools import pairwise

from modules import launch_utils, shared

from .. import doctor
from ..errors import TrtExtError
from ..sampling.route import describe
from .host import checkpoints, settings
from .host.infotext import last_routes
from .host.unet_option import host, store

_FLAG = re.compile(r"--[a-z][a-z0-9_-]*")
_PLAIN_VALUES = ("--use-cpu", "--precision", "--device-id", "--gpu-device-id")


class LastError(logging.Handler):
    """Hears the extension's log."""

    text = "none"

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        self.text = f"{record.getMessage()}: {error!r}" if error else record.getMessage()


LAST_ERROR = LastError(logging.WARNING)


def flags(arguments: Sequence[str]) -> str:
    """A value may be a password, a token or a path, so only harmless flags show theirs."""
    words = []
    for before, word in pairwise(["", *arguments]):
        flag, equals, value = word.partition("=")
        if _FLAG.fullmatch(flag):
            words.append(flag + equals + (value if flag in _PLAIN_VALUES else "…" * len(equals)))
        else:
            words.append(word if before in _PLAIN_VALUES else "…")
    return " ".join(words) or "none"


def _architecture() -> str:
    try:
        return checkpoints.chosen().architecture.title
    except TrtExtError as error:
        return f"unknown. {error}"


def report() -> str:
    text = doctor.report(
        store(),
        f"Host: {host().name} {launch_utils.git_tag()}",
        f"Flags: {flags(sys.argv[1:])}",
        f"Weights: {host().precision()}",
        f"Architecture: {_architecture()}",
        f"SD Unet: {shared.opts.sd_unet}",
        f"Settings: {settings.saved()}",
        f"Last picture: {describe(last_routes()) or 'none'}",
        f"Last error: {LAST_ERROR.text}",
    )
    for name in sorted(checkpoints.listed(), key=len, reverse=True):
        text = text.replace(name, "<checkpoint>")
    return text

"""The HTTP API. The WebUI leaves an extension's routes open, so these check its credentials."""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from secrets import compare_digest
from typing import Any, Literal

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPBasic, HTTPBasicCredentials
from modules import initialize_util, shared
from pydantic import BaseModel

from ..convert import Adjust
from ..errors import CheckpointError, TrtExtError
from ..profiles.presets import customised
from ..profiles.profile import BOUNDS, parse_ends, parse_size
from ..store.inventory import list_entries
from . import actions, machine
from .host import checkpoints
from .host.unet_option import host, store
from .jobs import JOBS, Busy

PREFIX = "/trt-ext/v1"
_BASIC = Depends(HTTPBasic(auto_error=False))
_Text = str | int | None  # pydantic 1 turns a number into text, and pydantic 2 would refuse it


class ProfileBody(BaseModel):
    """Values as on the command line: "512-896", or one number. `prefer` is as in "512x768"."""

    batch: _Text = None
    width: _Text = None
    height: _Text = None
    tokens: _Text = None
    prefer: _Text = None

    class Config:
        extra = "forbid"  # above all, no program and no arguments

    def adjust(self) -> Adjust:
        given = {name: str(value) for name, value in self if value not in (None, "")}
        ends = {name: parse_ends(given[name]) for name in BOUNDS if name in given}
        prefer = parse_size(given["prefer"]) if "prefer" in given else None
        return partial(customised, ends=ends, prefer=prefer)


class CheckBody(ProfileBody):
    checkpoint: str | None = None


class ConvertBody(ProfileBody):
    checkpoints: list[str] | Literal["all"] | None = None
    builder: Literal["python", "trtexec"] = "python"


def _authenticate(request: Request, given: HTTPBasicCredentials | None = _BASIC) -> None:
    """--api-auth, or failing that --gradio-auth, by password or by the browser's session."""
    if shared.cmd_opts.api_auth:
        accounts = shared.cmd_opts.api_auth.split(",")
    else:
        accounts = [":".join(pair) for pair in initialize_util.get_gradio_auth_creds()]
    if not accounts:
        return
    attempt = f"{given.username}:{given.password}".encode() if given else None
    if attempt and any(compare_digest(attempt, account.encode()) for account in accounts):
        return
    # Gradio 4 ends these cookies' names with an id of the server.
    cookies = (value for name, value in request.cookies.items() if name.startswith("access-token"))
    if not any(cookie in getattr(request.app, "tokens", ()) for cookie in cookies):
        raise HTTPException(401, "Incorrect username or password", {"WWW-Authenticate": "Basic"})


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except TrtExtError as error:
        raise HTTPException(409 if isinstance(error, Busy) else 422, str(error)) from None


def convert(body: ConvertBody) -> dict[str, Any]:
    with _refusing():
        builder = machine.program() if body.builder == "trtexec" else None
        if body.checkpoints is None:
            job = actions.convert_chosen(body.adjust(), builder)
        elif body.checkpoints == "all":
            job = actions.convert_files(checkpoints.everything(), body.adjust(), builder)
        elif body.checkpoints:
            job = actions.convert_files(checkpoints.named(body.checkpoints), body.adjust(), builder)
        else:
            raise CheckpointError('The list of checkpoints is empty. Name some, or pass "all".')
        JOBS.start(job)
    return progress()


def progress() -> dict[str, Any]:
    if not (job := JOBS.latest):
        return {"state": "idle"}
    facts = {name: getattr(job, name) for name in ("state", "title", "task", "phase", "done")}
    facts["message"] = f"{job.message} {job.notice}".strip()
    rows = [dataclasses.asdict(row) for row in job.rows]
    return facts | {"seconds": job.seconds, "rows": rows, "log": list(job.lines)}


def cancel() -> dict[str, bool]:
    return {"cancelled": JOBS.cancel()}


def check(body: CheckBody) -> dict[str, Any]:
    with _refusing():
        if body.checkpoint is None:
            architecture = checkpoints.chosen().architecture
        else:
            (path,) = checkpoints.named([body.checkpoint])
            architecture = host().file_architecture(path)
        profile = body.adjust()(machine.preset_for(architecture))
        result = machine.check_profile(architecture, profile)
    fixes = [{k: str(v) for k, v in fix.profile.ranges().items()} for fix in result.fixes]
    return {
        "green": result.green,
        "message": result.message,
        "memory": result.memory,
        "fixes": fixes,
    }


def engines() -> list[dict[str, Any]]:
    networks = {entry.key: entry.spec.network for entry in store().entries()}
    served = checkpoints.by_architecture() if networks else {}
    return [
        dataclasses.asdict(row) | {"checkpoints": served.get(networks.get(row.key, ""), [])}
        for row in list_entries(store(), machine.toolchain_if_any())
    ]


def add_api(demo: object, app: FastAPI) -> None:
    router = APIRouter(prefix=PREFIX, tags=["TensorRT"], dependencies=[Depends(_authenticate)])
    for method, endpoints in {"POST": (convert, cancel, check), "GET": (progress, engines)}.items():
        for endpoint in endpoints:
            router.add_api_route(
                f"/{endpoint.__name__}", endpoint, methods=[method], response_model=None
            )
    app.include_router(router)

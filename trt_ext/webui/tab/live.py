"""Answers the browser code in javascript/, which fills the tab and presses its buttons.

It goes past Gradio's queue and its rendering, which take too long while a picture is generated.
Each answer is made from the present state alone, so nothing on the page outlives its cause.
"""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from modules import infotext_utils

from ...errors import BuildError, TrtExtError
from .. import actions, forecast, machine
from ..compare import compare
from ..host import checkpoints, switch
from ..host.infotext import last_routes, left_to_torch
from ..host.unet_option import hook, host
from ..host.upcoming import Upcoming
from ..jobs import JOBS, Busy, Job
from . import results, stored, views
from .form import Form
from .markup import note, tag

Answer = dict[str, Any]  # by the name of a place on the page, its HTML; and facts for the code

# By a button's name. Each takes the form, and the key of the row that the button is in.
_JOBS: dict[str, Callable[[Form, str], Job]] = {
    "convert": lambda form, _: actions.convert_chosen(form.adjust, form.program()),
    "convert_all": lambda form, _: actions.convert_files(
        checkpoints.everything(), form.adjust, form.program()
    ),
    "convert_some": lambda form, _: actions.convert_files(
        form.selected(), form.adjust, form.program()
    ),
    "export": lambda form, _: actions.export(checkpoints.named([checkpoints.chosen().name])),
    "export_some": lambda form, _: actions.export(form.selected()),
    "show_command": lambda form, _: actions.write_script(
        form.adjust, machine.program(form.arguments)
    ),
    "compare": lambda form, _: compare(form.to_compare()),
    "rebuild": lambda _, key: actions.rebuild(key),
    "remove": lambda _, key: actions.remove(key),
}


def _refusal(form: Form, action: str, key: str = "", *, start: bool = False) -> str:
    try:
        JOBS.check_free()
        job = _JOBS[action](form, key)
        if start:
            JOBS.start(job)
    except TrtExtError as error:
        return views.refusal(str(error), of_program=isinstance(error, BuildError))
    return ""


def _press(form: Mapping[str, Any], action: str, key: str = "") -> Answer:
    return {"reply": _refusal(Form(**form), action, key, start=True)}


def _cancel() -> Answer:
    return {"cancelled": JOBS.cancel()}


def _heading(form: Form, rows: Sequence[stored.Stored]) -> Answer:
    try:
        chosen = checkpoints.chosen()
        preset = machine.preset_for(chosen.architecture)
    except TrtExtError as error:
        return {"checkpoint": note("red", str(error)), "validator": ""}
    own = (row for row in rows if not row.automatic and row.network == chosen.architecture)
    profile, precision = form.adjust(preset), host().precision()
    parts = (
        views.checkpoint(chosen, precision, [row for row in own if row.precision == precision]),
        views.to_build(profile, not form.sliders, form.by_program),
        "" if machine.toolchain().is_tensorrt else views.on_cpu(machine.why_on_cpu()),
    )
    validator = views.validator(form.check(chosen.architecture, profile))
    return {"checkpoint": tag("div", *parts), "validator": validator, "preset": preset.ranges()}


def _job(form: Form) -> Answer:
    if not (job := JOBS.latest):
        return dict.fromkeys(("job", "rows", "log", "state", "job_stamp"), "")
    state = "failed" if job.state == "done" and job.failure else job.state
    return {
        "state": state,
        "job_stamp": f"{job.started} {state}",  # its result is fetched again when this changes
        "job": views.job_status(job, form.by_program),
        "rows": views.job_rows(job),
        "log": tag("pre", "\n".join(list(job.lines))),
    }


def _status(form: Mapping[str, Any], refused: Mapping[str, str] | None = None) -> Answer:
    """`refused` is the last press, if it was. Its refusal is given for as long as it holds."""
    if job := actions.take_up():
        with contextlib.suppress(Busy):
            JOBS.start(job)
    read = Form(**form)
    answer, rows = _job(read), stored.rows()  # in this order, so a job that is over shows in them
    return answer | {
        **_heading(read, rows),
        "reply": _refusal(read, **refused) if refused else "",  # type: ignore[arg-type]
        "route": views.last_picture(last_routes(), left_to_torch(), hook().router.background.busy),
        # The tables are fetched when this changes, since they read every checkpoint's header.
        "store_stamp": str(hash((*rows, *checkpoints.listed()))),
    }


def _engines() -> Answer:
    rows = stored.rows()
    return {"engines": views.store_tables(rows, checkpoints.by_architecture() if rows else {})}


def _result() -> Answer:
    job = JOBS.latest
    return {"result": results.show(job.result) if job and job.state != "running" else ""}


def _switch() -> Answer:
    return {"switched_at": switch.switched_at}


def _badge(
    passes: Sequence[Mapping[str, Any]],
    chosen: Mapping[str, str],
    pasted: Sequence[str],
    shown: Mapping[str, Any],
) -> Answer:
    """A request's overrides are the settings that are `shown` in its tab, and those `pasted`."""
    overrides = {**shown, **infotext_utils.create_override_settings_dict(pasted)}
    upcoming = [
        Upcoming(**{**each, "styles": tuple(each["styles"]), "overrides": overrides})
        for each in passes
    ]
    return {"badge": views.badge(*forecast.picture(upcoming, chosen))}


_QUESTIONS: dict[str, Callable[..., Answer]] = {
    ask.__name__[1:]: ask for ask in (_status, _press, _cancel, _engines, _result, _switch, _badge)
}


def answer(question: str) -> str:
    name, arguments = json.loads(question)
    return json.dumps(_QUESTIONS[name](**arguments))

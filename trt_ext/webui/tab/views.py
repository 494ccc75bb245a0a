"""The parts of the tab that say how things stand, and the badge."""

import json
from collections.abc import Mapping, Sequence

from ...profiles.limits import Check
from ...profiles.profile import Profile
from ...sampling.route import Kind, Route, describe
from ..host.checkpoints import Chosen
from ..jobs import Job
from .markup import Html, Tone, button, note, quiet, table, tag
from .stored import Stored

_USE_PYTHON = button("Use the Python builder", python="")
_NETWORKS = {
    Kind.TEXT: "The text encoder",
    Kind.ENCODER: "The VAE's encoder",
    Kind.DECODER: "The VAE's decoder",
    Kind.UPSCALER: "The upscaler",
}


def validator(result: Check) -> Html:
    if result.green:
        return note("green", tag("b", "Green. "), result.message)
    message = result.message
    for fix in result.fixes:
        message = message.replace(fix.label, "")
    buttons = (
        button(f"Apply: {fix.label.removesuffix('.')}", profile=json.dumps(fix.profile.ranges()))
        for fix in result.fixes
    )
    return note("red", tag("b", "Red. "), message, *buttons)


def checkpoint(chosen: Chosen, precision: str, profiles: Sequence[Stored]) -> Html:
    """`profiles` are those of its architecture and of this precision."""
    if not profiles:
        state = f"It has no {precision} engines yet: press Convert."
    elif ready := [row.sizes for row in profiles if not row.obstacle]:
        state = f"It has engines for {'; and for '.join(ready)}."
    elif stale := profiles[0].stale:
        state = f"Its engines are stale: {stale}. Press Rebuild below."
    else:
        obstacle = next(row.obstacle for row in profiles if row.obstacle)
        state = f"Its pictures run in torch: {obstacle.reason}. {obstacle.cure}"
    return tag("p", tag("b", chosen.name), f" is {chosen.architecture.title}. {state}")


def to_build(profile: Profile, is_preset: bool, by_program: bool) -> Html:
    source = "the preset" if is_preset else "your sliders' profile"
    size = f"{profile.width.preferred}×{profile.height.preferred}"
    builder = ", with trtexec" if by_program else ""
    return quiet(f"Convert builds {source}{builder}: {profile}, fastest at {size}.")


def on_cpu(cause: str | None) -> Html:
    return note("plain", f"{cause} On the CPU, engines are for testing and not for speed.")


def refusal(cause: str, of_program: bool) -> Html:
    return note("red", cause, _USE_PYTHON if of_program else "")


def job_status(job: Job, by_program: bool) -> Html:
    """`by_program` says whether that is still the builder that the page has chosen."""
    elapsed = "{:.0f}:{:02.0f}".format(*divmod(job.seconds // 1, 60))
    notice = tag("div", job.notice) if job.notice else ""
    if job.state == "running":
        files = f" ({len(job.rows)} of {job.files} done)" if job.files else ""
        bar = tag("progress", max=100, value=(percent := int(100 * job.done)))
        phase = "Cancelling" if job.cancelled.is_set() else job.phase
        facts = " · ".join(filter(None, (f"{percent}%", phase, elapsed)))
        return note("plain", tag("b", job.title), files, bar, quiet(job.task), quiet(facts), notice)
    is_success = job.state == "done" and not job.has_caveat
    tone: Tone = "red" if job.failure else "green" if is_success else "plain"
    word = {"done": f"Done in {elapsed}. ", "failed": "Failed. ", "cancelled": ""}[job.state]
    offer = _USE_PYTHON if job.failure and job.by_program and by_program else ""
    return note(tone, tag("b", word), job.message, offer, notice)


def job_rows(job: Job) -> Html:
    rows = [(row.checkpoint, row.architecture, row.status, row.reason) for row in job.rows]
    return table(("File", "Architecture", "Result", "Note"), rows) if rows else Html()


def _served(names: Sequence[str]) -> object:
    if len(names) < 2:
        return names[0] if names else "–"
    summary = tag("summary", f"{len(names)} checkpoints")
    return tag("details", summary, *(tag("div", name) for name in names))


def _state(row: Stored) -> str:
    if row.stale:
        return f"✖ stale: {row.stale}"
    return f"○ not in use: {row.obstacle.reason}" if row.obstacle else "✔ ready"


def store_tables(rows: Sequence[Stored], served: dict[object, list[str]]) -> Html:
    def listed(rows: Sequence[Stored]) -> Html:
        headings = ("Architecture", "Sizes", "Serves", "Disk", "Speed-up", "State", "")
        cells = (
            (
                row.title,
                tag("div", row.sizes, quiet(row.preferred and f"fastest at {row.preferred}")),
                _served(served.get(row.network, [])),
                f"{row.bytes / 2**20:.1f} MB",
                tag("div", *(tag("div", text) for text in row.speed_ups or ["not measured yet"])),
                _state(row),
                tag(
                    "div",
                    button("Rebuild", action="rebuild", key=row.key) if row.network else "",
                    button("Remove", action="remove", key=row.key),
                ),
            )
            for row in rows
        )
        return table(headings, cells)

    profiles, extra = ([row for row in rows if row.automatic == kind] for kind in (False, True))
    first = listed(profiles) if profiles else quiet("There are no profiles. Convert makes one.")
    if not extra:
        return first
    size = sum(row.bytes for row in extra) / 2**20
    summary = tag("summary", f"Built in the background: {len(extra)}, taking {size:.0f} MB")
    return tag("div", first, tag("details", summary, listed(extra)))


def last_picture(routes: Sequence[Route], in_torch: Mapping[Kind, Route], building: bool) -> Html:
    ran = describe(routes) or "none yet, or it ran without TensorRT"
    cures = " ".join(route.cure for route in routes if route.cure)
    busy = " Engines are being built in the background." if building else ""
    others = (
        quiet(f"{name} last ran in torch: {in_torch[kind].reason}. {in_torch[kind].cure}")
        for kind, name in _NETWORKS.items()
        if kind in in_torch
    )
    return tag("div", tag("p", tag("b", "Last picture: "), f"{ran}. {cures}{busy}"), *others)


def badge(routes: Sequence[Route], complaint: str) -> Html:
    """Green only if the whole UNet runs on engines, and all runs as it was asked to."""
    main = [route.kind for route in routes if not route.kind.is_extra]
    as_asked = not complaint and not any(r.reason for r in routes if r.kind.is_extra)
    is_green = as_asked and all(kind.is_engine or kind is Kind.TILED for kind in main)
    sign = "⚡" if is_green else "○" if set(main) == {Kind.TORCH} else "◐"
    cures = " ".join(route.cure for route in routes if route.cure)
    return tag(
        "span",
        f"{sign} {describe(routes)}",
        complaint and f". {complaint}",
        class_=f"trt-badge trt-{'green' if is_green else 'plain'}",
        title=cures or "What will run the next picture, as its infotext will say.",
    )

"""Builds HTML. Everything that comes from a file, a user or a builder goes through `tag`."""

import html
from collections.abc import Iterable, Sequence
from typing import Literal

Tone = Literal["green", "red", "plain"]


class Html(str):
    """Markup that is already safe."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """`class_` gives class, and `data_key` gives data-key."""
    pairs = ((key.rstrip("_").replace("_", "-"), value) for key, value in attributes.items())
    listed = "".join(f' {key}="{html.escape(str(value))}"' for key, value in pairs)
    inner = (child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    return Html(f"<{name}{listed}>" + ("" if name == "img" else f"{''.join(inner)}</{name}>"))


def quiet(*children: object) -> Html:
    return tag("div", *children, class_="trt-quiet")


def note(tone: Tone, *children: object) -> Html:
    """A box whose meaning shows in a sign and a word, as well as in its colour."""
    sign = {"green": "✔ ", "red": "✖ ", "plain": ""}[tone]
    return tag("div", sign, *children, class_=f"trt-note trt-{tone}", role="status")


def button(label: str, **data: object) -> Html:
    return tag("button", label, class_="trt-button", **{f"data_{k}": v for k, v in data.items()})


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    """Each cell has its heading too, for a narrow screen, where a row is a column of its cells."""

    def cells(row: Sequence[object]) -> Iterable[Html]:
        return (tag("td", x, data_heading=h) for h, x in zip(headings, row, strict=True))

    head = tag("thead", tag("tr", *(tag("th", heading) for heading in headings)))
    body = tag("tbody", *(tag("tr", *cells(row)) for row in rows))
    return tag("div", tag("table", head, body), class_="trt-table")


def to_copy(label: str, text: str) -> Html:
    return tag("div", button(label, copy=""), tag("pre", text), class_="trt-copy")

"""What a job has made to look at or to copy: the trtexec script, or the comparison."""

import base64
import io
import math

from PIL.PngImagePlugin import PngInfo

from ...building.by_hand import Script
from ..compare import Comparison, Sample
from .markup import Html, quiet, tag, to_copy

_HEADINGS = ("way", "seconds", "speed-up", "difference from torch", "what ran")
_EXPLANATION = (
    "Times are for the whole picture, once its engines are ready. The difference is from torch's "
    "picture, of the range from black to white, and as PSNR. Click a picture for its full size."
)


def _source(sample: Sample) -> str:
    """With its infotext, so that a picture that is saved from the page can be made again."""
    (info := PngInfo()).add_text("parameters", sample.infotext)
    sample.image.save(file := io.BytesIO(), "png", pnginfo=info, compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _cells(comparison: Comparison, sample: Sample) -> tuple[str, ...]:
    error = comparison.difference(sample)
    difference = f"{error:.2%} ({-20 * math.log10(error):.1f} dB)" if error else "none"
    speed_up = f"{comparison.speed_up(sample):.2f}×"
    return sample.way, f"{sample.seconds:.2f}", speed_up, difference, sample.routes or "torch"


def _comparison(comparison: Comparison) -> Html:
    rows = [_cells(comparison, sample) for sample in comparison.samples]
    figures = (
        tag(
            "figure",
            tag("img", src=_source(sample), alt=way),
            tag("figcaption", tag("b", way), f" {seconds} s, {speed_up}"),
            quiet(f"difference: {difference}"),
            quiet(routes),
        )
        for sample, (way, seconds, speed_up, difference, routes) in zip(
            comparison.samples, rows, strict=True
        )
    )
    lines = (f"| {' | '.join(row)} |" for row in (_HEADINGS, ("---",) * len(_HEADINGS), *rows))
    text = "\n".join([comparison.caption, "", *lines])
    pictures = tag("div", *figures, class_="trt-pictures")
    return tag("div", pictures, quiet(_EXPLANATION), to_copy("Copy the table", text))


def show(result: object) -> Html:
    if isinstance(result, Script):
        return to_copy(f"Copy the script, for {result.shell}", result.text)
    return _comparison(result) if isinstance(result, Comparison) and result.samples else Html()

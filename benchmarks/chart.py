"""Draws docs/speed.png from results.json: python -m benchmarks.chart"""

import json
from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).parent
CASES = {"sd15-512": "SD 1.5, 512×512", "sdxl-1024": "SDXL, 1024×1024"}
BARS = {
    "torch": ("torch, as in the WebUI", "silver"),
    "torch-graph": ("torch in a CUDA graph", "silver"),
    "tensorrt-baked": ("TensorRT-RTX, weights baked in", "silver"),
    "torch-compile": ("torch.compile", "silver"),
    "trt-ext": ("trt-ext", "forestgreen"),
    "trt-ext-int8": ("INT8 (changes the picture)", "darkseagreen"),
    "trt-ext-fast": ("fast mode 3 (changes the picture)", "darkseagreen"),
}


def main() -> None:
    rows = json.loads((HERE / "results.json").read_bytes())
    times = {(row["case"], row["system"]): row["ms"] for row in rows}
    labels, colours = zip(*BARS.values(), strict=True)
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, (case, title) in zip(figure.subplots(1, 2, sharey=True), CASES.items(), strict=True):
        bars = axes.barh(labels, [times[case, system] for system in BARS], color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set(title=title, xticks=[], ylim=(len(BARS) - 0.5, -0.5))
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    runtime = next(row["runtime"] for row in rows if row["case"] in CASES)
    figure.supxlabel(f"Milliseconds a step; shorter is faster. {runtime}", size="medium")
    figure.savefig(HERE.parent / "docs" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()

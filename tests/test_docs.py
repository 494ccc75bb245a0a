import json

from benchmarks import bounds

from .support import ROOT


def times_in(page):
    """From each table whose first column is `case`, the cells under a system's name."""
    headings = []
    for line in page.splitlines():
        cells = [cell.strip(" `") for cell in line.strip("|").split("|")]
        if not line.startswith("|") or cells[0] == "case":
            headings = cells if cells[0] == "case" else []
        elif headings and cells[0] != "---":
            for heading, cell in zip(headings[1:], cells[1:], strict=True):
                if cell and " " not in heading:
                    yield (cells[0], heading), float(cell.replace(",", ""))


def test_the_tables_of_times_are_the_benchmarks():
    rows = json.loads((ROOT / "benchmarks" / "results.json").read_bytes())
    expected = {(row["case"], row["system"]): round(row["ms"], 1) for row in rows}
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    assert dict(times_in(page)) == expected


def test_the_table_of_whole_requests_is_the_benchmarks():
    rows = json.loads((ROOT / "benchmarks" / "webui.json").read_bytes())
    ms = {(row["host"], row["case"], row["unet"]): row["ms"] for row in rows if "ms" in row}
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    names = {"webui": "the WebUI", "forge": "Forge", "reforge": "reForge"}
    assert ms
    for host, case, _ in ms:
        section = page.split(f"## Whole requests in {names[host]}\n")[1].split("\n## ")[0]
        slow, fast = ms[host, case, "None"], ms[host, case, "TensorRT"]
        assert f"| `{case}` | {slow:,.0f} | {fast:,.0f} | {slow / fast:.2f}× |" in section


def test_the_lower_bounds_are_the_programs():
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    assert "\n".join(bounds.table()) in page

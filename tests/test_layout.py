"""Imports point one way, and only webui/ knows the WebUI."""

import ast
import graphlib
import re
import subprocess
import sys

from .support import ROOT

LAYERS = [
    "__init__ errors files",
    "program backends",
    "networks",
    "checkpoints reference profiles patches",
    "graph store",
    "runtime",
    "building",
    "convert sampling doctor",
    "bench",
    "demo",
    "cli webui",
    "__main__",
]
RANKS = {part: rank for rank, parts in enumerate(LAYERS) for part in parts.split()}
HOSTS = {"modules", "gradio", "fastapi", "pydantic", "ldm", "sgm"}


def imports(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*base, *module, alias.name] for alias in node.names)


def test_imports_point_one_way():
    for path in (ROOT / "trt_ext").rglob("*.py"):
        part = path.relative_to(ROOT / "trt_ext").parts[0].removesuffix(".py")
        for top, *rest in imports(path):
            assert top not in HOSTS or part == "webui", path
            if top == "trt_ext" and rest[0] != part:
                assert RANKS.get(rest[0], 0) < RANKS[part], (path, rest)


def test_no_modules_import_each_other_in_a_circle():
    paths = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts): p
        for p in (ROOT / "trt_ext").rglob("*.py")
    }
    needs = {
        name: {
            found
            for parts in imports(path)
            for found in (".".join(parts), ".".join(parts[:-1]))
            if found in paths
        }
        for name, path in paths.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(paths)


def test_nothing_reads_a_stack_frame():
    for path in (ROOT / "trt_ext").rglob("*.py"):
        assert not re.search(
            r"_getframe|currentframe|inspect\.stack", path.read_text(encoding="utf-8")
        ), path


def loads(module):
    code = f"import sys, {module}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split())


def test_starting_loads_nothing_heavy():
    assert not loads("trt_ext.cli") & {"torch", "onnx", "numpy"}
    assert "torch" not in loads("trt_ext.building.worker")
    assert not loads("trt_ext.sampling.hook") & {"onnx", "onnxruntime", "tensorrt_rtx"}

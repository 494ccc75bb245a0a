"""A program that does not work, and the script for running one by hand."""

import shutil
import subprocess

import pytest

from trt_ext.backends.toolchain import Toolchain, find_toolchain
from trt_ext.building import trtexec
from trt_ext.building.by_hand import HandBuild, posix_script, powershell_script
from trt_ext.building.cures import NAME_THE_PROGRAM, cure_for
from trt_ext.building.progress import Progress
from trt_ext.building.trtexec import Trtexec, build_with_program, find_program
from trt_ext.building.workshop import Workshop
from trt_ext.errors import BuildError
from trt_ext.graph.write import piece_model
from trt_ext.profiles.spec import pinned_spec
from trt_ext.program.shapes import Shape
from trt_ext.store.recipe import Recipe
from trt_ext.store.store import Store

from .stand_in_program import install
from .test_build import TEXT

RTX = Toolchain("rtx", "1.6", "any")
SPEC = pinned_spec(TEXT, "fp16", Shape(1, 0, 0, 77))


@pytest.mark.parametrize(
    "name, start, mode, cause",
    [
        ("readme", b"", 0o755, "was not found at"),
        ("tensorrt_rtx", b"\x7fELF", 0o644, "is not executable"),
        ("tensorrt_rtx.exe", b"MZ", 0o644, "is a program for Windows"),
    ],
)
def test_a_file_that_cannot_run_is_refused_with_the_cause(tmp_path, name, start, mode, cause):
    (tmp_path / name).write_bytes(start)
    (tmp_path / name).chmod(mode)
    with pytest.raises(BuildError, match=cause) as error:
        find_program(RTX, str(tmp_path))
    assert NAME_THE_PROGRAM in str(error.value)


@pytest.mark.parametrize(
    "contents, cause",
    [
        ("\x7fELF for another processor", "cannot be started: Exec format error"),
        ("#!/bin/sh\n", "said nothing, and ended with status 0"),
        ("#!/bin/sh\nexec sleep 600", "said nothing for 0.5 seconds"),
        ("#!/bin/sh\necho hello", "wrote no engine. hello"),
    ],
)
def test_a_program_that_builds_nothing_gets_the_setting(tmp_path, monkeypatch, contents, cause):
    if "sleep" in contents:
        monkeypatch.setattr(trtexec, "FIRST_LINE_SECONDS", 0.5)
    (path := tmp_path / "tensorrt_rtx").write_text(contents)
    path.chmod(0o755)
    (piece,) = Recipe(RTX).program(SPEC).pieces
    with pytest.raises(BuildError, match=cause) as error:
        build_with_program(Trtexec(str(path)), piece, piece_model(piece), RTX, tmp_path / "a")
    assert cure_for(str(error.value), RTX, "fp16", by_program=True) == NAME_THE_PROGRAM


def test_the_script_builds_real_engines_with_nvidias_layout(tmp_path):
    (tmp_path / "archive" / "lib").mkdir(parents=True)
    program, store = install(tmp_path / "archive" / "bin"), Store(tmp_path)
    toolchain, build = find_toolchain("tensorrt"), HandBuild(store)
    with Workshop(store, toolchain, program=Trtexec(str(program))) as workshop:
        script = build.write(workshop, [SPEC])
    assert not build.is_finished()
    subprocess.run(["bash", "-c", script.text], check=True)
    assert build.is_finished()
    program.unlink()
    assert build.take_up(toolchain, Progress()) == [SPEC] and not build.is_finished()
    assert all(b"__myl_" in store.engines.read(key)[0] for key in store.find(SPEC).pieces)


@pytest.mark.parametrize(
    "shell, write", [("bash", posix_script), ("zsh", posix_script), ("pwsh", powershell_script)]
)
def test_a_script_keeps_words_whole_and_stops_at_a_failure(tmp_path, shell, write):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell} on PATH")
    (folder := tmp_path / "a [b] 'c' $d").mkdir()
    word = "it's \u2019 $(x) `y` ; & %z% *"
    for last, is_finished in (("false", False), ("true", True)):
        script = write(folder, folder, [["touch", word], [shutil.which(last)]])
        output = subprocess.check_output([shell, "-c", f"{script.text}\necho alive"], text=True)
        assert output.strip() == "alive" and (folder / word).exists()
        assert (folder / "finished").exists() == is_finished

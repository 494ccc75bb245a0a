import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch

from trt_ext.checkpoints.checkpoint import read_checkpoint
from trt_ext.graph import export
from trt_ext.graph.export_folder import remove_unfinished
from trt_ext.program.shapes import Shape
from trt_ext.reference.torch_unet import random_unet
from trt_ext.runtime.measure import distance
from trt_ext.sampling.standalone import random_call

from ..support import ROOT, TINY, TINY_XL, state_of, write_checkpoint


def save(checkpoint, target, progress=lambda done: None):
    return export.export_onnx(read_checkpoint(checkpoint), target, "fp16", progress)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(
    "precision, dtype, limit, external",
    [
        ("fp32", torch.float32, 1e-4, False),
        ("fp32", torch.float32, 1e-4, True),
        ("fp16", torch.float16, 1e-2, True),
    ],
)
def test_the_model_stands_alone(tmp_path, monkeypatch, precision, dtype, limit, external):
    if external:
        monkeypatch.setattr(export, "MAX_INLINE_BYTES", 0)
    checkpoint = read_checkpoint(write_checkpoint(tmp_path / "a.safetensors", TINY_XL))
    export.export_onnx(
        checkpoint, target := tmp_path / "out" / "é.onnx", precision, lambda done: None
    )
    assert {path.name for path in target.parent.iterdir()} == {
        "é.onnx",
        *["é.onnx.data"] * external,
    }
    session = onnxruntime.InferenceSession(target)
    assert [tensor.name for tensor in session.get_inputs()] == ["x", "timesteps", "context", "y"]
    for shape in (Shape(1, 8, 8, 77), Shape(3, 9, 15, 154)):
        call = random_call(TINY_XL, shape, "cpu", torch.float32)
        (actual,) = session.run(None, {k: x.to(dtype).numpy() for k, x in call.inputs().items()})
        assert distance(torch.from_numpy(actual), random_unet(TINY_XL)(*call)) < limit


def test_an_interrupted_export_leaves_the_old_file(tmp_path):
    def interrupt(done):
        if done > 0.5:
            raise KeyboardInterrupt

    checkpoint = read_checkpoint(write_checkpoint(tmp_path / "a.safetensors"))
    (target := tmp_path / "a.onnx").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        export.export_onnx(checkpoint, target, "fp16", interrupt, overwrite=True)
    assert target.read_text() == "old" and len(list(tmp_path.iterdir())) == 2


@pytest.fixture
def twins(tmp_path):
    """Three checkpoints that all want to be twin.onnx."""
    torch.save(state_of(TINY, seed=1), tmp_path / "twin.ckpt")
    namesake = write_checkpoint(tmp_path / "other" / "twin.safetensors", seed=2)
    return write_checkpoint(tmp_path / "twin.safetensors"), tmp_path / "twin.ckpt", namesake


def test_each_checkpoint_replaces_only_its_own_export(tmp_path, twins):
    target, contents = tmp_path / "out" / "twin.onnx", {}
    for checkpoint in twins:
        contents[checkpoint] = save(checkpoint, target).read_bytes()
    assert names_in(target.parent) == {"twin.onnx", "twin.ckpt.onnx", "twin.safetensors.onnx"}
    for checkpoint in reversed(twins):
        assert save(checkpoint, target).read_bytes() == contents[checkpoint]
    assert {path.read_bytes() for path in target.parent.iterdir()} == set(contents.values())
    target.unlink()
    assert save(twins[1], target).name == "twin.ckpt.onnx"


def test_exports_that_do_not_name_their_source_are_kept(tmp_path, twins):
    old = onnx.ModelProto(ir_version=8, producer_name="trt-ext").SerializeToString()
    for name in (names := ("twin.onnx", "twin.ckpt.onnx")):
        (tmp_path / name).write_bytes(old)
    for _ in range(2):
        assert save(twins[1], tmp_path / "twin.onnx").name == "twin.ckpt.2.onnx"
    assert {(tmp_path / name).read_bytes() for name in names} == {old}


def test_twins_that_are_saved_at_the_same_time(tmp_path, twins, monkeypatch):
    monkeypatch.setattr(export, "MAX_INLINE_BYTES", 0)
    target = tmp_path / "out" / "twin.onnx"
    save(twins[0], target, lambda done: done or save(twins[1], target))
    models = ("twin.onnx", "twin.safetensors.onnx")
    assert names_in(target.parent) == {name + end for name in models for end in ("", ".data")}
    first, second = (onnx.load(target.with_name(name)).graph for name in models)
    assert max(first.initializer, key=onnx.TensorProto.ByteSize) not in list(second.initializer)


def test_an_export_that_needs_no_data_file_removes_its_old_one(tmp_path, twins, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(export, "MAX_INLINE_BYTES", 0)
        target = save(twins[0], tmp_path / "out" / "twin.onnx")
    save(twins[0], target)
    assert names_in(target.parent) == {"twin.onnx"}


def test_a_killed_export_is_in_plain_sight_until_the_next_one(tmp_path):
    checkpoint, target = write_checkpoint(tmp_path / "a.safetensors"), tmp_path / "out" / "a.onnx"
    code = (
        "import os, sys, pathlib; from tests.graph.test_export import save;"
        "save(*map(pathlib.Path, sys.argv[1:]), lambda done: done > 0.5 and os._exit(9))"
    )
    assert (
        subprocess.run([sys.executable, "-c", code, checkpoint, target], cwd=ROOT).returncode == 9
    )
    (left,) = names_in(target.parent)
    assert left.startswith("unfinished")
    save(checkpoint, target.with_stem("b"))
    assert names_in(target.parent) == {"b.onnx"}


def test_the_hidden_drafts_of_an_earlier_version_go_and_nothing_else(tmp_path):
    kept = [".export-mine/data", ".export-settings/data", ".export-settings/notes"]
    for name in ["sub/.export-k3_x9a0q/data", *kept]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    remove_unfinished(tmp_path, subfolders=True)
    assert not names_in(tmp_path / "sub") and all((tmp_path / name).exists() for name in kept)

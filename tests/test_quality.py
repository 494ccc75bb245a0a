"""benchmarks/quality.py without its trained model, and the page that shows its results."""

import json
import re

import pytest
import torch
from diffusers import DPMSolverMultistepScheduler, UNet2DModel

from benchmarks import cifar, quality

ROWS = json.loads(quality.RESULTS.read_text())
PAGE = quality.PAGE.read_text(encoding="utf-8")


def test_the_page_shows_the_results_and_each_modes_pictures():
    assert quality.table(ROWS) + "\n" in PAGE
    assert {(row["mode"], row["sampler"]) for row in ROWS} == {
        (mode, sampler) for mode in quality.MODES for sampler in cifar.SAMPLERS
    }
    pictures = re.findall(r"!\[.+\]\((.+)\)", PAGE)
    assert pictures == [f"quality/{mode}.png" for mode in quality.MODES]
    assert all((quality.PAGE.parent / picture).is_file() for picture in pictures)


@pytest.mark.parametrize("row", [row for row in ROWS if row["mode"] in ("fast-2", "fast-3")])
def test_fast_modes_2_and_3_beat_fewer_steps_as_the_page_says(row):
    assert row["psnr"] > row["fewer_steps_psnr"] and row["fewer_steps"] >= row["cost"]


@pytest.fixture(scope="module")
def unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    sizes = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    return UNet2DModel(**blocks, **sizes, add_attention=False).requires_grad_(False)


def test_a_short_step_on_the_true_features_is_the_full_one(unet):
    x = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    noise, deep = cifar.full_step(unet, x, 2.0)
    torch.testing.assert_close(cifar.short_step(unet, x, 2.0, deep), noise)


@pytest.mark.parametrize(("eta", "algorithm"), [(0, "dpmsolver++"), (1, "sde-dpmsolver++")])
def test_the_sampler_is_that_of_diffusers(eta, algorithm):
    def predict(x, sigma):
        inputs.append(x)
        return torch.tanh(x) * sigma / (sigma + 0.3)

    inputs, sigmas = [], cifar.karras(6)
    pictures = cifar.sample(predict, [0], 6, eta)
    theirs = DPMSolverMultistepScheduler(algorithm_type=algorithm)
    theirs.set_timesteps(6)
    theirs.sigmas, x = torch.tensor(sigmas), inputs[0]
    for time, sigma, after in zip(theirs.timesteps, sigmas, sigmas[1:], strict=False):
        walk = (cifar._brownian((0,), sigma) - cifar._brownian((0,), after)).float()
        unit = walk / (sigma - after) ** 0.5
        x = theirs.step(predict(x, sigma), time, x, variance_noise=unit).prev_sample
    torch.testing.assert_close(pictures, x.clamp(-1, 1), atol=1e-4, rtol=0)


def test_the_noise_path_has_independent_steps_of_the_right_size():
    sigmas = cifar.karras(5)
    path = torch.stack([cifar._brownian((0, 1), sigma).flatten() for sigma in sigmas])
    steps = path.diff(dim=0) / (-torch.tensor(sigmas).diff()).sqrt()[:, None]
    torch.testing.assert_close(steps.cov().float(), torch.eye(5), atol=0.06, rtol=0)


def test_a_run_scores_a_mode_and_keeps_its_references(unet, tmp_path, monkeypatch):
    monkeypatch.setattr(quality, "STEPS", 6)
    monkeypatch.setitem(quality.SEEDS, "fast", range(1))
    row, pictures = quality.measure(unet, "fast-2", "DPM++ 2M SDE", tmp_path)
    assert (row["full_steps"], row["short_steps"]) == (3, 3) and 3 < row["cost"] <= row[
        "fewer_steps"
    ]
    assert row["psnr"] == round(float(cifar.psnr(pictures["fast-2"], pictures["6 steps"])), 1)
    assert quality.reference(None, range(1), 6, 1.0, tmp_path).equal(pictures["6 steps"])
    others = [old for old in ROWS if (old["mode"], old["sampler"]) != ("fast-2", "DPM++ 2M SDE")]
    assert quality.merged(ROWS, [row]) == [others[0], row, *others[1:]]

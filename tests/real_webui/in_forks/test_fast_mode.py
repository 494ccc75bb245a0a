import pytest

from ..server import controlnet, using
from ..test_fast_mode import fast_picture


@pytest.mark.parametrize(
    ("sampler", "steps"), [("DPM++ 2M", "fssfsfsssfss"), ("Euler a", "fSSFSFSSSFSS")]
)
def test_the_steps_follow_the_sampler_also_under_controlnet(fork, sampler, steps):
    assert fast_picture(fork, steps, sampler_name=sampler).route.startswith("engine")
    control = using(controlnet(fork.unit("sd1_control")))
    picture = fast_picture(fork, steps, sampler_name=sampler, **control)
    assert picture.route == "blocks (ControlNet is in use) + fast mode 3"

import base64
import io
import re

from PIL import Image


def test_a_comparison_has_times_differences_and_pictures_with_their_infotext(modules):
    from trt_ext.webui.compare import Comparison, Sample
    from trt_ext.webui.tab.results import show

    def sample(way, grey, routes, seconds):
        return Sample(way, Image.new("RGB", (8, 8), (grey,) * 3), f"a {way}", routes, seconds)

    samples = [sample("torch", 0, "", 3), sample("INT8", 51, "engine pinned + INT8", 2)]
    html = show(Comparison("<b>", samples))
    assert "| torch | 3.00 | 1.00× | none | torch |" in html
    assert "| INT8 | 2.00 | 1.50× | 20.00% (14.0 dB) | engine pinned + INT8 |" in html
    assert "<pre>&lt;b&gt;" in html
    files = (io.BytesIO(base64.b64decode(data)) for data in re.findall('base64,([^"]*)', html))
    assert [Image.open(file).info["parameters"] for file in files] == ["a torch", "a INT8"]

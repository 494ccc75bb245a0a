"""Compares pictures with torch's, and sees what torch still ran beside the engines."""

import json
import re
from functools import cache

# No picture is square, so that a patch which is handed a transposed one goes wrong.
LANDSCAPE = {"width": 128, "height": 64}
PORTRAIT = {"width": 64, "height": 128}
OPERATORS = {"conv2d", "group_norm", "layer_norm", "gelu"}
# SD 1.5's layout has 66 convolutions, 109 norms, and 16 transformers. Each of those has proj_in,
# proj_out, a feed-forward and two attentions.
TRANSFORMERS = 16
LAYERS = 66 + 109 + 5 * TRANSFORMERS


def watched(webui, unet, **request):
    """A picture, with how often torch ran each of the operators in its steps."""
    webui.run("operators.start()")
    try:
        picture = webui.generate(unet, **request)
    finally:
        counts = webui.run("result = operators.stop()")
    assert counts, "no step was seen"
    picture.in_torch = {name: count for name, count in counts.items() if name in OPERATORS}
    return picture


def warmed_up(webui, unet="TensorRT", **request):
    """Pictures, up to one that comes after all builds and comparisons with torch."""
    pictures = [watched(webui, unet, **request)]
    while len(pictures) < 4 and pictures[-1].in_torch:
        webui.finish_background()
        pictures.append(watched(webui, unet, **request))
        old, new = pictures[-2:]
        if (old.route, old.in_torch) == (new.route, new.in_torch) and "built" not in str(new.route):
            break
    return pictures


@cache
def _unpatched(webui, checkpoint, request):
    return webui.generate("None", **json.loads(request))


def switched_on(webui, on=None, settings=None, visible=True, least=1, **request):
    """Checks the pictures with `on` and `settings` added to the request, and without them again.

    They must change the picture by more than `least`.
    """
    request = LANDSCAPE | request
    patched = request | (on or {})
    checkpoint = webui.run("from modules import shared\nresult = shared.opts.sd_model_checkpoint")
    plain = _unpatched(webui, checkpoint, json.dumps(request))
    with webui.restoring_settings():
        webui.set(**settings or {})
        ours, torchs = warmed_up(webui, **patched), watched(webui, "None", **patched)
    off = webui.generate("TensorRT", **request)
    assert torchs.route is None and torchs.pixels.std() > 5
    assert set(torchs.in_torch) == OPERATORS
    assert max(gaps := [picture.distance(torchs) for picture in ours]) <= 0.02, gaps
    effect = ours[-1].distance(plain)
    assert effect > least if visible else effect <= 0.02, effect
    assert off.route.startswith("engine") and "torch" not in off.route
    assert off.distance(plain) <= 0.02
    return ours[-1]


def assert_share(picture, cause, attentions, total=LAYERS):
    """Nothing but attentions ran in torch, and the route owns up to one of those numbers of them."""
    assert picture.in_torch == {}, (picture.route, picture.in_torch)
    found = re.fullmatch(r"blocks \(([^;]+)(?:; (\d+) of (\d+) layers)?\)", picture.route)
    assert found and cause in found[1], picture.route
    on_engines, layers = int(found[2] or total), int(found[3] or total)
    assert layers == total and layers - on_engines in attentions, picture.route


def truthful(webui, edges=0, **request):
    """Gives the picture of "None". Its route says "engine" only if torch ran no layer.

    In a fork, torch convolves the last line or column of each upsampled image of an odd size.
    `edges` is their number.
    """
    request = LANDSCAPE | request
    pictures = warmed_up(webui, "Automatic", **request)
    ours, torchs = pictures[-1], watched(webui, "None", **request)
    assert torchs.route is None and torchs.pixels.std() > 5 and set(torchs.in_torch) == OPERATORS
    assert max(gaps := [picture.distance(torchs) for picture in pictures]) <= 0.02, (
        ours.route,
        gaps,
    )
    assert re.search(f'TensorRT: "?{re.escape(ours.route)}', ours.infotext)
    if ours.route.startswith("engine") and "torch" not in ours.route:
        assert ours.in_torch == ({"conv2d": edges} if edges else {}), (ours.route, ours.in_torch)
    if ours.route.startswith("torch") and " + " not in ours.route:
        assert ours.in_torch == torchs.in_torch
    return ours


def on_engines(webui, route, **request):
    picture = truthful(webui, **request)
    assert picture.route.startswith(route), picture.route
    assert "torch" not in picture.route and "blocks" not in picture.route, picture.route
    return picture

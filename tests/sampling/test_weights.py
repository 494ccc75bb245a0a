import gc
import random
import threading
import weakref

import pytest
import torch
from safetensors.torch import save
from torch.multiprocessing.reductions import StorageWeakRef

from trt_ext.program.shapes import Shape
from trt_ext.reference.torch_unet import random_unet, randomise
from trt_ext.runtime.measure import distance
from trt_ext.runtime.memory import DTYPES
from trt_ext.runtime.weights import Weights
from trt_ext.sampling.standalone import installed

from ..support import TINY, TINY_XL
from .conftest import DEVICE, OUTSIDE, PINNED, PRECISION, RANGED, spoil_results


def move(unet):
    """As a trip to the CPU and back does: new memory for every weight, the old overwritten."""
    old = [weight.data for weight in unet.parameters()]
    for weight in unet.parameters():
        weight.data = weight.data.clone()
    for data in old:
        data.fill_(float("nan"))


def patch_like_a_lora(unet, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in unet.parameters():
        weight.copy_(weight * (1 + 0.1 * torch.randn(weight.shape, generator=generator)).to(weight))


def test_weights_overwritten_in_place_change_the_next_output(rig):
    call = rig.call(PINNED)
    before = rig.run(call)
    rig.both(lambda unet: patch_like_a_lora(unet, 1))
    assert rig.check(PINNED) == "engine pinned" and distance(rig.run(call), before) > 0.05
    rig.both(randomise)
    assert len(rig.store.entries()) == 2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_closing_leaves_the_model_exactly_as_it_was(rig, layout):
    rig.both(lambda unet: unet.to(memory_format=layout))
    assert rig.check(PINNED) == "engine pinned"
    rig.hook.close()
    for ours, theirs in zip(rig.unet.parameters(), rig.twin.parameters(), strict=True):
        assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()
    if layout == torch.contiguous_format:
        assert save(rig.unet.state_dict()) == save(rig.twin.state_dict())


@pytest.mark.parametrize("made, moved", [(True, False), (False, True), (False, False)])
def test_weights_and_calls_under_inference_mode(rig, made, moved):
    with torch.inference_mode(made):
        rig.unet = random_unet(TINY, 0, DEVICE, DTYPES[PRECISION])
    with torch.inference_mode():
        for weight in rig.unet.parameters() if moved else ():
            weight.data = weight.data.clone()
        assert rig.fresh(PINNED) == rig.fresh(PINNED) == "engine pinned"
    rig.hook.close()
    for ours, theirs in zip(rig.unet.parameters(), rig.twin.parameters(), strict=True):
        assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()
        assert ours.is_inference() == (made or moved)


def test_the_weights_can_be_saved_between_pictures(rig):
    for _ in range(2):
        assert rig.fresh(PINNED) == "engine pinned"
        assert save(rig.unet.state_dict()) == save(rig.twin.state_dict())
    rig.hook.close()
    assert not any(module._state_dict_pre_hooks for module in rig.unet.modules())


def test_weights_that_someone_has_kept_are_not_jumbled(rig):
    kept = rig.unet.state_dict()
    assert rig.check(PINNED) == "engine pinned"
    assert save(kept) == save(rig.twin.state_dict())
    views = [weight.data for weight in rig.unet.parameters()]
    rig.hook.make_way()
    assert all(map(torch.equal, views, rig.twin.parameters()))


def test_reordering_moves_no_weight_that_is_only_the_models(rig):
    weights = [weight for weight in rig.unet.parameters() if weight.dim() == 4]
    before = [weight.data_ptr() for weight in weights]
    for _ in range(2):
        assert rig.fresh(PINNED) == "engine pinned"
        assert [weight.data_ptr() for weight in weights] == before


def test_sampling_under_inference_mode_leaves_a_model_that_can_be_trained(rig):
    with torch.inference_mode():
        assert rig.check(PINNED) == rig.check(PINNED, seed=1) == "engine pinned"
    assert rig.check(PINNED) == "engine pinned"
    assert not any(weight.is_inference() for weight in rig.unet.parameters())
    with torch.inference_mode():
        rig.hook.close()
    rig.unet.requires_grad_()(*rig.call(PINNED)).float().mean().backward()
    assert all(weight.grad is not None for weight in rig.unet.parameters())


def test_unloading_from_another_thread_waits_for_the_call(rig, monkeypatch):
    call, real, threads = rig.call(PINNED), Weights.bind, []
    expected = rig.run(call)

    def bind_and_be_interrupted(*args):
        binding = real(*args)
        threads.append(threading.Thread(target=rig.hook.make_way))
        threads[-1].start()
        threads[-1].join(0.3)
        return binding

    monkeypatch.setattr(Weights, "bind", bind_and_be_interrupted)
    assert torch.equal(rig.run(call), expected)
    threads[0].join()
    assert all(weight.is_contiguous() for weight in rig.unet.parameters())


def test_a_hypernetwork_left_hanging_on_an_attention_costs_nothing(rig):
    attention = rig.unet.middle_block[1].transformer_blocks[0].attn2
    attention.hyper_k = attention.hyper_v = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.ReLU()
    )
    assert rig.check(PINNED) == "engine pinned"


def test_there_is_one_copy_of_the_weights_and_none_is_kept_alive(rig):
    rig.check(PINNED)
    storages = {w.untyped_storage().data_ptr(): w.untyped_storage() for w in rig.unet.parameters()}
    assert sum(s.nbytes() for s in storages.values()) == sum(
        w.nbytes for w in rig.twin.parameters()
    )
    references = [StorageWeakRef(storage) for storage in storages.values()]
    del storages
    move(rig.unet)
    assert all(reference.expired() for reference in references)


def test_a_model_that_is_let_go_can_be_freed(rig):
    rig.check(PINNED)
    reference = weakref.ref(next(rig.unet.parameters()))
    rig.hook.let_go()
    rig.load(TINY)
    gc.collect()
    assert reference() is None


def test_torch_gets_its_own_layout_back(rig):
    rig.check(PINNED)
    rig.fresh(OUTSIDE)
    assert all(weight.is_contiguous() for weight in rig.unet.parameters())


def test_a_bias_that_a_lora_adds_is_not_ignored(rig):
    def set_bias(unet, on):
        layer = unet.middle_block[1].transformer_blocks[0].attn1.to_v
        layer.bias = torch.nn.Parameter(torch.ones_like(layer.weight[0])) if on else None

    rig.check(PINNED)
    rig.both(lambda unet: set_bias(unet, True))
    assert rig.fresh(PINNED) == "torch (a LoRA has added a bias to a layer)"
    rig.both(lambda unet: set_bias(unet, False))
    assert rig.fresh(PINNED) == "engine pinned"


def test_fp8_weights_run_in_torch(rig):
    rig.check(PINNED)
    rig.unet.out[2].to(torch.float8_e4m3fn)
    rig.job()
    assert rig.hook.unet(rig.unet, rig.call(PINNED), lambda call: "torch's") == "torch's"
    assert rig.routes == "torch (the weights are float8_e4m3fn)"


@pytest.mark.parametrize("seed", range(4))
def test_random_histories_always_give_torchs_result(make_rig, tmp_path, monkeypatch, seed):
    chance, rig = random.Random(seed), make_rig(tmp_path)
    failing = random.Random(seed)

    def sometimes_fail(output):
        if failing.random() < 0.02:
            raise RuntimeError("injected")
        return output

    def switch_in_place():
        state = random_unet(rig.architecture, chance.randrange(9), DEVICE).state_dict()
        rig.both(lambda unet: unet.load_state_dict(state))

    def replace_a_parameter(unet):
        layer = unet.middle_block[0].in_layers[2]
        layer.weight = torch.nn.Parameter(-layer.weight.contiguous(), requires_grad=False)

    def lora():
        number = chance.randrange(9)
        rig.both(lambda unet: patch_like_a_lora(unet, number))

    events = [
        rig.job,
        rig.job,
        lora,
        switch_in_place,
        lambda: rig.load(chance.choice([TINY, TINY_XL]), chance.randrange(9)),
        lambda: move(rig.unet),
        lambda: rig.both(replace_a_parameter),
        rig.hook.end_sampling,
        rig.hook.make_way,
        rig.hook.let_go,
        lambda: (rig.hook.close(), rig.job()),
        lambda: rig.unet.state_dict(),
    ]
    shapes = [PINNED, PINNED, RANGED, OUTSIDE, PINNED._replace(rows=6), Shape(5, 9, 8, 154)]
    spoil_results(monkeypatch, sometimes_fail)
    seen = set()
    with installed(rig.hook):
        for step in range(50):
            chance.choice(events)()
            seen.update(rig.check(chance.choice(shapes), step).split(" + "))
    assert {"engine pinned", "engine range"} <= seen

"""`compute="fp8"` in the modules and in whole models."""

import copy
import pickle

import pytest

import nvfp4
from tests.nvfp4.torch.architectures import converted, float_model, logits
from tests.nvfp4.torch.support import assert_same, assert_same_state, nt, routes, tokens, torch, weights


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu("sm90"))])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return request.param


@pytest.mark.parametrize("stacked", [False, True])
def test_a_block_keeps_its_arithmetic_through_moves_copies_and_loads(place, stacked):
    parts, kind, x = weights(stacked), nt.MoE if stacked else nt.MLP, tokens(place, 5)
    function, routing = (nvfp4.moe, routes(place, 5)) if stacked else (nvfp4.mlp, ())
    packed = (nvfp4.pack(*each, device=place, compute="fp8") for each in (parts[:2], parts[2:]))
    expected, plain = function(x, *packed, *routing), kind(*parts, device=place)
    module, loaded = (
        kind(*parts, compute="fp8").to(place),
        kind(*weights(stacked), compute="fp8", device=place),
    )
    loaded.load_state_dict(plain.state_dict())
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for each in (module, loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
        assert_same(each(x, *routing), expected)
    assert not torch.equal(plain(x, *routing), expected) and "compute='fp8'" in repr(module)
    assert_same_state(module.state_dict(), plain.state_dict())


def test_a_gradient_passes_straight_through_the_rounding(place):
    weight, x = weights()[0], tokens(place, 5).requires_grad_()
    grads = [
        torch.autograd.grad(nt.Linear(weight, compute=compute, device=place)(x).sum(), x)
        for compute in ("fp8", None)
    ]
    assert_same(*grads)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_every_layer_of_a_model_gets_it(place, tmp_path, model_type):
    floats = float_model(model_type)
    loaded = nt.from_pretrained(converted(floats, tmp_path), compute="fp8", device_map=place, warm_up=False)
    exact = logits(floats.to(place))
    nt.quantize_model(floats, compute="fp8")
    for model in (loaded, floats):
        assert {m.compute for m in model.modules() if isinstance(m, nt.Linear | nt.MLP | nt.MoE)} == {"fp8"}
        assert 0 < (logits(model) - exact).norm() < 0.15 * exact.norm()


def test_bad_arguments_come_before_any_work(tmp_path):
    for words, options in [
        ("compute='int8' is unknown", {"compute": "int8"}),
        ("leave out activation_format", {"compute": "fp8", "activation_format": "nvfp4"}),
    ]:
        for call, argument in [
            (nt.from_pretrained, tmp_path),
            (nt.quantize_model, torch.nn.Identity()),
            (nt.Linear, weights()[0]),
        ]:
            with pytest.raises(ValueError, match=words):
                call(argument, **options)

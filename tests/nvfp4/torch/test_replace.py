import copy

import pytest

import nvfp4
from tests.nvfp4.torch.support import assert_same, assert_same_state, nt, torch

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.1,
}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
DENSE = ("model.layers.0.mlp", "model.layers.1.mlp")
EXPERTS = tuple(f"{name}.experts" for name in DENSE)
MODELS = {
    "llama": ({"mlp_bias": True}, DENSE),
    "qwen2": ({}, DENSE),
    "qwen3": ({}, DENSE),
    "phi3": ({}, DENSE),
    "gemma2": ({}, DENSE),
    "nemotron": ({"mlp_bias": True}, DENSE),
    "qwen3_moe": (ROUTED | {"mlp_only_layers": [0]}, (DENSE[0], EXPERTS[1])),
    "gpt_oss": ({"num_local_experts": 4, "num_experts_per_tok": 2}, EXPERTS),
}


def tiny(family, device="cpu", **options):
    options = SIZES | MODELS.get(family, [{}])[0] | options
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **options)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.detach().normal_(std=0.3)
    return model.to(device, torch.bfloat16).eval().requires_grad_(False)


def prompt(device):
    return torch.arange(2, 14, device=device).reshape(2, 6)


def make_exact(block):
    """Gives it weights that NVFP4 holds exactly, so that only the activations' roundings are left."""
    for name, parameter in block.named_parameters():
        if not name.endswith("bias"):
            signs = torch.randint(0, 2, parameter.shape) * 2 - 1
            parameter.copy_(
                signs * torch.tensor([0.5, 1, 2, 3, 6, 6, 6, 6])[torch.randint(0, 8, signs.shape)]
            )
            parameter[..., ::16], parameter[..., ::16, :] = 6, -6  # every block has the largest value
            parameter /= 8


@pytest.mark.parametrize("family", MODELS)
def test_replaced_blocks_compute_what_the_old_ones_did(device, family):
    model, names = tiny(family), MODELS[family][1]
    old = model.get_submodule(names[1])
    make_exact(old)
    given = [torch.randn(7, 64).bfloat16()]
    if names[1] in EXPERTS:
        given += [torch.rand(7, 4).argsort()[:, :2].contiguous(), torch.rand(7, 2)]
    expected = copy.deepcopy(old).float()(given[0].float(), *given[1:])

    report = nt.replace_mlps(model.to(device))
    assert report == (names, {})
    actual = model.get_submodule(names[1])(*(tensor.to(device) for tensor in given)).cpu()
    assert (actual - expected).norm() < 3 * 2**-9 * expected.norm()  # three roundings to bfloat16


@pytest.mark.parametrize("activation_format", [None, "nvfp4"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_replaced_model_generates_and_its_state_dict_loads(device, family, activation_format):
    model, other = tiny(family, device), tiny(family)
    before = model(prompt(device)).logits.float()
    for each in model, other:
        nt.replace_mlps(each, activation_format=activation_format)
    other.to(device).load_state_dict(model.state_dict())

    after = model(prompt(device)).logits
    assert 0 < (after - before).norm() < 0.4 * before.norm()  # each 4-bit operand is off by a tenth
    assert_same(other(prompt(device)).logits, after)
    texts = [each.generate(prompt(device), max_new_tokens=4, do_sample=False) for each in (model, other)]
    assert texts[0].shape == (2, 10) and torch.equal(*texts)


def test_a_replaced_model_compiles_to_one_graph(compiler):
    device, backend = compiler
    model = tiny("qwen3_moe", device).float()  # a dense layer and a routed one
    nt.replace_mlps(model)
    expected = model(prompt(device), use_cache=False).logits
    actual = torch.compile(model, fullgraph=True, backend=backend)(prompt(device), use_cache=False).logits
    # Inductor reorders the float32 sums around our blocks, which can tip a rounding to bfloat16.
    assert (actual - expected).norm() <= (0 if backend == "aot_eager" else 2**-8 * expected.norm())


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "nf4"])
def test_the_bytes_are_those_of_quantize_with_one_global_for_gate_and_up(device, format):
    model = tiny("llama", device, mlp_bias=False)
    gate, up, down = (layer.weight for layer in list(model.model.layers[0].mlp.children())[:3])
    gate *= 3
    shared = {"amax": float(gate.abs().max())} if format == "nvfp4" else {}
    parts = [nvfp4.quantize(w.cpu(), format, **o) for w, o in ((gate, shared), (up, shared), (down, {}))]
    nt.replace_mlps(model, format=format)
    assert_same_state(model.model.layers[0].mlp.state_dict(), nt.MLP(*parts).state_dict())


def with_forward(change):
    def edit(mlp):
        base = type(mlp)
        mlp.__class__ = type("Variant", (base,), {"forward": lambda self, x: change(self, x, base.forward)})

    return edit


def clamped(self, x, _):
    return self.down_proj(self.act_fn(self.gate_proj(x)).clamp(max=100) * self.up_proj(x))


class Adapted(torch.nn.Linear):
    pass


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda mlp: setattr(mlp, "act_fn", torch.nn.GELU()), "GeGLU or squared ReLU (it has GELU)"),
        (lambda mlp: setattr(mlp, "act_fn", torch.nn.Hardswish()), "does not compute SwiGLU"),
        (with_forward(lambda self, x, forward: 1.01 * forward(self, x)), "does not compute SwiGLU"),
        (with_forward(lambda self, x, forward: (forward(self, x), None)), "does not compute SwiGLU"),
        (with_forward(clamped), "does not compute SwiGLU"),
        (with_forward(lambda self, x, forward: forward(self, x.view(-1, 7))), "could not be checked"),
        (lambda mlp: setattr(mlp, "norm", torch.nn.LayerNorm(4)), "also holds norm.weight"),
        (lambda mlp: setattr(mlp, "up_proj", Adapted(64, 128)), "not a plain Linear"),
        (lambda mlp: mlp.up_proj.register_forward_hook(print), "hooks"),
        (lambda mlp: delattr(mlp, "up_proj"), "no gate, up and down"),
        (lambda mlp: mlp.to("meta"), "meta device"),
    ],
)
def test_what_is_not_plain_swiglu_is_left_alone_with_a_reason(edit, words):
    model = tiny("llama")
    edit(old := model.model.layers[0].mlp)
    report = nt.replace_mlps(model)
    assert report.replaced == DENSE[1:] and list(report.left_alone) == [DENSE[0]]
    assert words in report.left_alone[DENSE[0]] and words in str(report)
    assert model.model.layers[0].mlp is old


def test_other_activations_of_real_models_are_left_alone():
    """The exact GELU is within 5e-4 of the one that GeGLU has, but is not the same."""
    for model in tiny("gemma2", hidden_activation="gelu"), tiny("qwen3_moe", hidden_act="gelu"):
        report = nt.replace_mlps(model)
        assert not report.replaced and len(report.left_alone) == 2
        assert all("GELU" in reason for reason in report.left_alone.values())


def test_odd_sizes_skipped_layers_and_a_second_call_are_reported():
    report = nt.replace_mlps(tiny("llama", intermediate_size=48), format="mxfp4")
    assert report == ((), dict.fromkeys(DENSE, "K=48 is not a multiple of 32"))
    model = tiny("llama")
    assert nt.replace_mlps(model, skip="*.0.*") == (DENSE[1:], {DENSE[0]: "it is in skip"})
    assert nt.replace_mlps(model) == (DENSE[:1], {DENSE[1]: "it is replaced already"})


def test_a_shared_block_stays_shared_and_the_random_state_is_untouched():
    model = tiny("llama")
    first, second = model.model.layers
    second.mlp, state = first.mlp, torch.get_rng_state()
    assert nt.replace_mlps(model).replaced == DENSE
    assert first.mlp is second.mlp and torch.equal(torch.get_rng_state(), state)


def test_after_an_error_the_model_is_as_it_was(device):
    model = tiny("llama", device)
    model.model.layers[1].mlp.up_proj.weight[3, 5] = torch.nan
    before = dict(model.named_modules())
    with pytest.raises(ValueError, match=r"(?s)3, 5.*model.layers.1.mlp. The model has not been changed"):
        nt.replace_mlps(model)
    for options in {"format": "fp8"}, {"activation_format": "mxfp4"}, {"recipe": "even"}:
        with pytest.raises(ValueError, match=next(iter(options.values()))):
            nt.replace_mlps(model, **options)
    assert dict(model.named_modules()) == before

"""Calibration, in `quantize_model` and in `nvfp4 convert`, and `nvfp4 eval`."""

import copy
import json

import numpy as np
import pytest

import nvfp4
from nvfp4.cli import main
from tests.nvfp4.torch.architectures import ARCHITECTURES, float_model, transformers
from tests.nvfp4.torch.support import assert_same_state, nt, torch
from tests.support import assert_same_tensor

WORDS = np.random.default_rng(0).integers(3, 96, 768).tolist()
BATCHES = list(torch.tensor(WORDS).view(3, 1, 256))
CALIBRATE = ["--context", "256", "--device", "cpu", "--calibrate"]


@torch.no_grad()
def rough_model(model_type="llama", **changes):
    """Returns a tiny model whose weights NVFP4 does not hold exactly."""
    model = float_model(model_type, **changes)
    for parameter in model.parameters():
        parameter.mul_(torch.rand_like(parameter) / 2 + 0.5)
    return model


def saved(model, folder):
    """Saves a model with a tokenizer, and a text of WORDS."""
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("[ \n]"), "removed")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "floats")
    model.save_pretrained(folder / "floats")
    lines = (" ".join(f"w{word}" for word in WORDS[first : first + 16]) for first in range(0, 768, 16))
    (folder / "text.txt").write_text("\n".join(lines), "utf-8")
    return str(folder / "floats"), str(folder / "text.txt")


@torch.no_grad()
def inputs_in_one_pass(model):
    """Returns the rows that each linear layer is given when the whole model runs."""
    rows, model = {}, copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, x, name=name: rows.setdefault(name, []).append(x[0]))
    for ids in BATCHES:
        model(ids, use_cache=False)
    return {name: [x.reshape(-1, x.shape[-1]) for x in each] for name, each in rows.items()}


def test_each_layer_is_fitted_to_the_inputs_of_the_float_model(device, tmp_path):
    model = rough_model().train()
    rows, weights = inputs_in_one_pass(model), copy.deepcopy(model.state_dict())
    nt.quantize_model(model, recipe="modelopt", method="hessian", calibration=iter(BATCHES), device=device)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert model.model.layers[1].input_layernorm.weight.device.type == "cpu"
    model.save_pretrained(tmp_path)
    ckpt = nvfp4.open_checkpoint(tmp_path)
    for name in filter(lambda name: name != "lm_head", rows):
        x = torch.cat(rows[name])
        assert ckpt.input_scale(name) == (pytest.approx(float(x.abs().max()) / 2688, rel=1e-4), "multiply")
        options = {"hessian": x.T @ x, "global_scale": ckpt[name].global_scale}
        expected = nvfp4.quantize(weights[f"{name}.weight"], method="hessian", **options)
        # The Hessian's last bits depend on the order of its sums, and may tip a row or two.
        assert (ckpt[name].codes == expected.codes.numpy()).all(1).mean() > 0.9, name


def each_architecture(*quick):
    cases = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in ARCHITECTURES]
    return pytest.mark.parametrize("model_type", cases)


@each_architecture("gemma4")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_layer_by_layer_gives_the_inputs_of_one_pass(model_type):
    model = rough_model(model_type)
    if model_type == "gemma4":  # Its last layers take their keys and values from earlier ones.
        text = ARCHITECTURES["gemma4"][1]["text_config"] | {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
        text["layer_types"] = text["layer_types"] * 2
        model = rough_model(model_type, text_config=text)
    rows = inputs_in_one_pass(model)
    nt.quantize_model(model, recipe="modelopt", calibration=BATCHES)
    scales = {
        key.removesuffix(".input_scale"): t for key, t in model.state_dict().items() if "input_scale" in key
    }
    names = [name for name in scales.keys() & rows.keys() if sum(map(len, rows[name])) >= 256]
    assert len(names) >= 4
    for name in names:
        assert float(scales[name]) == pytest.approx(
            float(torch.cat(rows[name]).abs().max()) / 2688, rel=1e-5
        ), name


@each_architecture("qwen3_moe", "gpt_oss", "llama4")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_convert_calibrates_as_quantize_model_does(model_type, tmp_path, monkeypatch):
    # For some families, AutoTokenizer would put its own rules in place of our tiny tokenizer's.
    plain_tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", plain_tokenizer)
    model = rough_model(model_type)
    floats, text = saved(model, tmp_path)
    convention = "modelopt" if model_type == "gpt_oss" else "compressed-tensors"
    options = ["--method", "hessian", "--convention", convention, "--quiet", *CALIBRATE, text]
    assert main(["convert", floats, str(tmp_path / "out"), *options]) == 0
    assert main(["audit", str(tmp_path / "out")]) == 0
    settings = json.loads((tmp_path / "out/config.json").read_bytes())["quantization_config"]
    assert settings["config_groups"]["group_0"]["input_activations"]["num_bits"] == 4
    converted, original = nt.from_pretrained(tmp_path / "out"), copy.deepcopy(model)
    nt.quantize_model(model, recipe=convention.replace("-", "_"), method="hessian", calibration=BATCHES)
    if model_type != "gpt_oss":
        return assert_same_state(converted.state_dict(), model.state_dict())
    # Its stacks are stored with one global scale, so only the errors can be compared.
    nt.quantize_model(plain := copy.deepcopy(original), method="search")
    given = []
    original.model.layers[0].mlp.register_forward_pre_hook(lambda _, x: given.extend(x))
    with torch.no_grad():
        original(BATCHES[0])
        exact, *others = (each.model.layers[0].mlp(given[0])[0] for each in (original, converted, plain))
    assert (others[0] - exact).norm() < (others[1] - exact).norm()


def test_an_expert_is_fitted_to_its_own_tokens_or_falls_back():
    model = rough_model("mixtral", num_hidden_layers=1)
    experts, calls = model.model.layers[0].mlp.experts, []

    def route(router, x, result):
        ids = torch.tensor([0, 1]).repeat(256, 1)
        ids[::2, 1], ids[0, 0] = 0, 2  # Expert 1 has every other token, 2 has three, and 3 has none.
        calls.append(x[0].reshape(256, 64))
        return *result[:-1], ids

    model.model.layers[0].mlp.gate.register_forward_hook(route)
    with pytest.warns(UserWarning, match=r"2 layers or experts .*'search'.*experts\.2, .*experts\.3$"):
        nt.quantize_model(model, recipe="modelopt", method="hessian", calibration=BATCHES)
    new, own = model.model.layers[0].mlp.experts, torch.cat(calls)[1::2]
    gate, up = (own @ w.T for w in experts.gate_up_proj[1].detach().chunk(2))
    hidden, state = torch.nn.functional.silu(gate) * up, new.state_dict()
    scales = [float(state[f"{e}.down_proj.input_scale"]) for e in range(4)]
    assert scales[1] == pytest.approx(float(hidden.abs().max()) / 2688, rel=1e-5)
    assert scales[2] == scales[3] >= max(scales[:2])
    down = nvfp4.unpack(new._packed.units[1].weights)
    assert_same_tensor(down[3], nvfp4.quantize(experts.down_proj[3].detach(), method="search"))
    expected = nvfp4.quantize(experts.down_proj[1].detach(), method="hessian", hessian=hidden.T @ hidden)
    assert (down[1].codes == expected.codes).all(1).float().mean() > 0.9


def test_padding_is_not_calibrated_on():
    models = [rough_model(num_hidden_layers=1) for _ in range(2)]
    ids = torch.cat(BATCHES)
    padded = {"input_ids": torch.nn.functional.pad(ids, (0, 9))}
    padded["attention_mask"] = (padded["input_ids"] != 0).long()
    for model, batch in zip(models, (ids, padded), strict=True):
        model.model.embed_tokens.weight.data[0] = torch.eye(64)[0]  # The norm makes this a large input.
        nt.quantize_model(model, recipe="modelopt", calibration=[batch])
    first, second = (float(m.state_dict()["model.layers.0.self_attn.q_proj.input_scale"]) for m in models)
    assert first == second


def test_any_module_can_be_calibrated():
    layers = torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 16)
    model, x = torch.nn.Sequential(*layers), torch.randn(300, 32)
    largest = float(model[:2](x).detach().max())
    nt.quantize_model(model, recipe="modelopt", calibration=[x])
    assert float(model.state_dict()["2.input_scale"]) == pytest.approx(largest / 2688)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "hessian"}, "pass calibration=batches"),
        ({"method": "search", "format": "nf4"}, "NVFP4's scales"),
        ({"calibration": BATCHES, "format": "mxfp4"}, "calibration is for NVFP4"),
        ({"calibration": []}, "list of batches"),
        ({"calibration": ["some text"]}, "list of batches"),
        ({"calibration": BATCHES[0]}, "list of batches"),
        ({"calibration": [BATCHES[0][:, :9]]}, "has 9 tokens, but needs at least 256"),
        ({"calibration": [{"inputs_embeds": torch.full((1, 256, 64), torch.nan)}]}, "given NaN"),
    ],
)
def test_a_refused_calibration_leaves_the_model_as_it_was(options, words):
    model = rough_model(num_hidden_layers=1)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=words):
        nt.quantize_model(model, **options)
    assert_same_state(model.state_dict(), before)
    assert not any(module._forward_pre_hooks or "forward" in vars(module) for module in model.modules())


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched")
    model = rough_model(max_position_embeddings=512)
    model.lm_head.weight.data *= 10  # With flat predictions, the divergence would be lost in rounding.
    floats, text = saved(model, folder)
    assert main(["convert", floats, str(folder / "out"), "--method", "search", "--quiet"]) == 0
    return str(folder / "out"), floats, text


def test_convert_searches_without_data(searched):
    name, (out, floats, _) = "model.layers.1.mlp.down_proj", searched
    expected = nvfp4.quantize(
        nvfp4.open_checkpoint(floats)[name], recipe="compressed_tensors", method="search"
    )
    assert_same_tensor(nvfp4.open_checkpoint(out)[name], expected)
    assert nvfp4.open_checkpoint(out).input_scale(name) is None


def evaluated(capsys, out, floats, text, *options):
    capsys.readouterr()
    arguments = ["--reference", floats, "--text", str(text), "--context", "500", "--device", "cpu", *options]
    return main(["eval", out, *arguments]), capsys.readouterr()


@pytest.mark.parametrize(
    ("compute", "options"),
    [("w4a16", {}), ("w4a4", {"activation_format": "nvfp4"}), ("fp8", {"compute": "fp8"})],
)
@torch.no_grad()
def test_eval_agrees_with_torch_and_transformers(searched, capsys, compute, options):
    status, printed = evaluated(capsys, *searched, "--compute", compute, "--json")
    models = (
        transformers.AutoModelForCausalLM.from_pretrained(searched[1]),
        nt.from_pretrained(searched[0], **options),
    )
    results = [[model(ids, labels=ids) for ids in torch.tensor([WORDS]).split(500, 1)] for model in models]
    losses = [(499 * first.loss + 267 * second.loss) / 766 for first, second in results]
    p, q = (
        torch.distributions.Categorical(logits=torch.cat([r.logits[0, :-1] for r in each]))
        for each in results
    )
    expected = {
        "tokens": 766,
        "reference_perplexity": losses[0].exp(),
        "perplexity": losses[1].exp(),
        "kl": torch.distributions.kl_divergence(p, q).mean(),
        "top1_agreement": (p.mode == q.mode).float().mean(),
    }
    found = json.loads(printed.out)
    assert (status, found["compute"]) == (0, compute)
    assert {key: found[key] for key in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-4
    )


def test_a_text_from_windows_scores_the_same(searched, capsys, tmp_path):
    with open(searched[2], encoding="utf-8") as file:
        (tmp_path / "text").write_text(file.read() + "\n\n", "utf-8-sig", newline="\r\n")
    plain = evaluated(capsys, *searched)[1].out
    assert "766 tokens" in plain and evaluated(capsys, *searched[:2], tmp_path / "text")[1].out == plain


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "has 0 tokens"), (b"w5\n", "has 1 tokens"), ("w5 w6 w7".encode("utf-16"), "is not UTF-8")],
)
def test_a_text_that_cannot_serve_is_refused(searched, capsys, tmp_path, content, words):
    (text := tmp_path / "text").write_bytes(content)
    status, printed = evaluated(capsys, *searched[:2], text)
    assert status == 2 and words in printed.err
    assert main(["convert", searched[1], str(tmp_path / "out"), *CALIBRATE, str(text)]) == 2
    assert words in capsys.readouterr().err and list(tmp_path.iterdir()) == [text]


def test_bad_commands_are_refused(searched, capsys, tmp_path):
    assert "pass --context 512" in evaluated(capsys, *searched, "--context", "600")[1].err
    other, _ = saved(rough_model(vocab_size=112), tmp_path)
    assert (
        "96 kinds of token and the reference 112" in evaluated(capsys, searched[0], other, searched[2])[1].err
    )
    assert main(["convert", searched[1], str(tmp_path / "out"), "--method", "hessian"]) == 2
    assert "pass --calibrate TEXT" in capsys.readouterr().err


def test_each_window_starts_as_the_tokenizer_starts_a_text(tmp_path):
    from nvfp4.torch._text import windows

    floats, _ = saved(rough_model(num_hidden_layers=1), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(floats, bos_token="w95")
    processors = pytest.importorskip("tokenizers").processors
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "w95 $A", special_tokens=[("w95", 95)]
    )
    tokenizer.save_pretrained(floats)
    found = [ids[0].tolist() for ids in windows(tmp_path / "text.txt", floats, 501)]
    assert found == [[95, *WORDS[:500]], [95, *WORDS[500:]]]


def test_an_accent_is_the_same_however_it_is_stored(tmp_path):
    from nvfp4.torch._text import windows

    floats, _ = saved(rough_model(num_hidden_layers=1), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(floats)
    tokenizer.add_tokens("caf\N{LATIN SMALL LETTER E WITH ACUTE}")
    tokenizer.save_pretrained(floats)
    (tmp_path / "text.txt").write_text("w5 cafe\N{COMBINING ACUTE ACCENT}", "utf-8")
    assert windows(tmp_path / "text.txt", floats)[0].tolist() == [[5, 96]]

"""The whole-model benchmarks and examples run correctly."""

import re

import pytest


def test_the_benchmarks_decoder_follows_the_model(device):
    torch = pytest.importorskip("torch")
    from benchmarks.model import Decoder, tokens_per_second
    from tests.nvfp4.torch.test_replace import nt, tiny  # skips without transformers

    model = tiny("llama", device).float()
    decoder = Decoder(model, batch=2, length=6)
    decoder.run(decoder.step, 5)
    torch.testing.assert_close(decoder.logits, model(decoder.tokens[:, :5]).logits[:, -1:], atol=1e-4, rtol=0)
    nt.replace_mlps(model.bfloat16())
    _, same_as_eager = tokens_per_second(model, batch=2, length=6)
    assert same_as_eager


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["llama-3-8b", "qwen3-30b-a3b"])
def test_the_benchmark_of_generate_reports_every_case(shape, capsys):
    pytest.importorskip("accelerate")
    from benchmarks.model import main

    sizes = "--layers 1 --hidden 128 --intermediate 32 --vocabulary 96 --batches 1 --tokens 3 --prompt 4"
    main(["--generate", shape, "--device", "cpu", *sizes.split()])
    table = capsys.readouterr().out.split("\n\n")[-1]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    cases = [[weights, mode] for mode in ("eager", "compiled") for weights in ("bf16", "W4A16")]
    assert [row[:2] for row in rows] == cases
    assert all(float(cell) > 0 for row in rows for cell in (row[3], row[5]))


def test_the_lora_example_learns_and_reloads(tmp_path, capsys):
    pytest.importorskip("peft")
    from examples.lora import main
    from nvfp4 import cli
    from tests.nvfp4.torch.test_calibration import rough_model, saved

    floats, text = saved(rough_model(num_hidden_layers=1), tmp_path)
    assert cli.main(["convert", floats, str(tmp_path / "nvfp4"), "--quiet"]) == 0
    main([str(tmp_path / "nvfp4"), text, str(tmp_path / "adapter"), "--context", "384", "--device", "cpu"])
    before, after, reloaded = map(float, re.findall(r"^loss \D+([\d.]+)$", capsys.readouterr().out, re.M))
    assert reloaded == after < before - 0.01


@pytest.mark.slow
def test_the_lora_benchmark_reports_every_case(capsys):
    pytest.importorskip("peft")
    from benchmarks.lora import main

    sizes = "--layers 1 --hidden 128 --intermediate 64 --tokens 8 16 --steps 1 --weights nvfp4 nf4"
    main(["--device", "cpu", *sizes.split()])
    rows = re.findall(r"^\| (\d+) \| (\w+) \| [\d.]+ \|", capsys.readouterr().out, re.M)
    assert rows == [(tokens, weights) for tokens in ("8", "16") for weights in ("nvfp4", "nf4")]

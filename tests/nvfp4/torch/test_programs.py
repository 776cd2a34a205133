"""The tensor-parallel example and the whole-model benchmark run correctly."""

import re
import sys

import pytest

from tests.support import ROOT, output_of, python


@pytest.mark.lengthy
def test_two_processes_give_the_result_of_one(tmp_path):
    pytest.importorskip("torch")
    command = ROOT / "examples/tensor_parallel.py", "--init-method", (tmp_path / "store").as_uri()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {"WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": 1}
    ranks = [python(*command, RANK=rank, **shared) for rank in (0, 1)]
    try:
        outputs = [output_of(process) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    for rank, output in enumerate(outputs):
        assert float(re.search(f"rank {rank} of 2: .* by (\\S+)", output)[1]) < 1e-6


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

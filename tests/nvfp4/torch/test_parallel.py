"""Two processes under torchrun give the result of one, and each reads only its part."""

import sys

import pytest

import nvfp4
from nvfp4.torch._parallel import Ranks
from tests.nvfp4.torch.architectures import converted, float_model, logits, save_tokenizer
from tests.nvfp4.torch.support import ON_GPU, assert_same, nt, torch
from tests.support import ROOT, output_of, python

pytest.importorskip("accelerate")
TWO_GPUS = [*ON_GPU, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")]
# These have biases, interleaved and fused rows, no gate, Llama 4's routing, and sizes that divide unevenly.
MODELS = {
    "gpt_oss": {"num_local_experts": 3},
    "llama": {"intermediate_size": 112},
    "llama4": {},
    "nemotron_h": {},
    "phi3": {},
}


def torchrun(*arguments):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    launcher = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
    )
    process = python(*launcher, *arguments, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS=1)
    try:
        return output_of(process)
    finally:
        process.terminate()


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("device", "names"),
    [
        ("cpu", ["gpt_oss"]),
        pytest.param("cpu", list(MODELS)[1:], marks=pytest.mark.slow),
        pytest.param("cuda", list(MODELS), marks=TWO_GPUS),
    ],
)
def test_two_processes_give_the_result_of_one(device, names, tmp_path):
    paths = {
        name: converted(float_model(name, **MODELS[name]), tmp_path / name, "--convention", "modelopt")
        for name in names
    }
    runs = [(parallel, path) for path in paths.values() for parallel in ("tensor", "expert")]
    torchrun("-m", "tests.nvfp4.torch.rank", device, *(f"{parallel}:{path}" for parallel, path in runs))
    for parallel, path in runs:
        expected = logits(nt.from_pretrained(path, device_map=device)).cpu()
        first, second = (torch.load(path / f"{parallel}-{rank}.pt") for rank in (0, 1))
        assert_same(first["logits"], second["logits"])
        # A block's float32 sum has another order, which can tip a later rounding to bfloat16.
        assert (first["logits"] - expected).norm() <= 2**-10 * expected.norm(), (parallel, path)
        for name, q in nvfp4.open_checkpoint(path).items():
            if isinstance(q, nvfp4.QuantizedTensor) and name.endswith(("gate_proj", "up_proj", "down_proj")):
                parts = [seen["read"].get(name, 0) for seen in (first, second)]
                whole_expert = parallel == "expert" and name.split(".")[-3] == "experts"
                assert sum(parts) == q.codes.nbytes and (0 in parts) == whole_expert, name


def test_a_block_that_is_too_small_to_divide_is_refused():
    with pytest.raises(ValueError, match="3 experts cannot be divided among 4 processes"):
        Ranks("expert", 0, 4).share((3, 64, 128), 16)
    with pytest.raises(ValueError, match=r"48 hidden values cannot be divided.*use 3 at most"):
        Ranks("tensor", 0, 4).share((64, 48), 16)


def test_a_model_with_no_block_to_divide_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("nvfp4.torch._load.join_group", lambda kind: Ranks(kind, 0, 2))
    with pytest.warns(UserWarning, match="each process holds the whole model"):
        nt.from_pretrained(converted(float_model("llama", hidden_act="gelu"), tmp_path), parallel="tensor")


@pytest.mark.slow
def test_the_example_generates_the_text_of_one_process(tmp_path):
    path = converted(float_model("mixtral"), tmp_path)
    tokenizer = save_tokenizer(path)
    tokens = nt.from_pretrained(path).generate(torch.tensor([[7]]), max_new_tokens=8, do_sample=False)
    output = torchrun(ROOT / "examples/tensor_parallel.py", path, "--parallel", "expert", "--prompt", "w7")
    assert output.count(repr(tokenizer.decode(tokens[0]))) == 2

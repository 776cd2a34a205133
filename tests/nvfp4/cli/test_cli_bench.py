import re
import statistics

import numpy as np
import pytest

import nvfp4
from nvfp4.cli import bench, main
from nvfp4.cuda_kernels.host.families import FAMILIES
from tests.support import assert_bits

SMALL = ["--k", "256", "--n", "512", "--tokens", "1", "20"]


@pytest.fixture
def small_dual_gemm(monkeypatch):
    monkeypatch.setattr(bench, "DUAL_GEMM", {(24, 128, 256): 2.0, (40, 64, 512): 8.0})


@pytest.mark.too_big_to_emulate
@pytest.mark.parametrize(
    ("options", "types"),
    [
        ("", "nvfp4 weights, bfloat16 x"),
        ("--activation-format nvfp4", "nvfp4 weights, nvfp4 x"),
        ("--format mxfp4 --activation-format fp8", "mxfp4 weights, fp8 x"),
        ("--format nf4", "nf4 weights, bfloat16 x"),
    ],
)
def test_a_layer(backend, capsys, options, types):
    assert main(["bench", "--backend", backend, *SMALL, *options.split()]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert types in lines[0]
    assert [(row[0], row[-1]) for row in map(str.split, lines[-2:])] == [("1", "equal"), ("20", "equal")]


@pytest.mark.too_big_to_emulate
def test_dual_gemm(backend, capsys, small_dual_gemm):
    assert main(["bench", "--backend", backend, "--dual-gemm"]) == 0
    _, table, footnote, _ = capsys.readouterr().out.split("\n\n")
    _, *rows, means = map(str.split, table.splitlines())
    assert [row[:3] + row[4:] for row in rows] == [
        ["24", "128", "256", "2.000", "equal"],
        ["40", "64", "512", "8.000", "equal"],
    ]
    ours = statistics.geometric_mean(float(row[3]) for row in rows)
    assert list(map(float, means[2:])) == pytest.approx([ours, 4], rel=0.01)
    assert "not measured by us" in footnote


@pytest.mark.parametrize("options", [SMALL, ["--dual-gemm"]], ids=["layer", "dual_gemm"])
def test_a_wrong_result_in_the_timed_call_is_reported(monkeypatch, capsys, small_dual_gemm, options):
    def negated(x, w, out, right=nvfp4.gate_up_swiglu):
        out[...] = -right(x, w, out=out)

    monkeypatch.setattr(nvfp4, "gate_up_swiglu", negated)
    assert main(["bench", "--backend", "reference", *options]) == 1
    assert "  equal" not in capsys.readouterr().out


def test_tuning_on_this_gpu(gpu_backend, capsys):
    assert (
        main(["bench", "--backend", gpu_backend, "--k", "512", "--n", "512", "--tokens", "8", "--tune"]) == 0
    )
    kernel = "|".join(FAMILIES)
    assert re.search(rf"(({kernel}) \d+x\d+x\d+( /\d)? +){{2}}equal$", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--k 100 --n 8", "pad K to 112"),
        ("--dual-gemm --tokens 8", "its own shapes"),
        ("--backend reference --k 32 --n 8 --tune", "times a GPU's tiles"),
        ("--format nf4 --activation-format nvfp4", "nf4"),
    ],
)
def test_bad_options(capsys, options, advice):
    assert main(["bench", *options.split()]) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize("quantized", [False, True])
def test_a_resident_call_repeats_with_no_copy_or_allocation(kernel_backend, monkeypatch, quantized):
    from nvfp4._api.checks import check_call
    from nvfp4._backends.gpu.stopwatch import ResidentCall
    from nvfp4._backends.gpu.weights import DeviceWeights

    rng = np.random.default_rng(0)
    parts = [nvfp4.quantize(weight) for weight in rng.standard_normal((4, 32, 64)) / 8]
    first = nvfp4.pack(*parts[:2], backend=kernel_backend)
    second = DeviceWeights(kernel_backend, first._device, parts[2:], [None, None])  # in the same emulator
    x = rng.standard_normal((3, 64)).astype("bfloat16")
    x = nvfp4.quantize(x) if quantized else x
    call = ResidentCall(first, check_call(None, x, first, out_dtype="float16"), stream=0)
    call.launch(first)
    with monkeypatch.context() as patch:
        for name in ("allocate", "write"):
            patch.setattr(type(first._device), name, lambda *_: pytest.fail("a graph cannot capture this"))
        call.launch(second)
    assert_bits(call.result(), nvfp4.gate_up_swiglu(x, second, out_dtype="float16"))

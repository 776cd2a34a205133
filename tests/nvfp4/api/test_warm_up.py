"""After `warm_up` no call compiles, and after tuning `plan` still tells the oracle every bit."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from nvfp4._backends import signatures
from nvfp4.cuda_kernels.host.families import FAMILIES, choose_schedule
from nvfp4.cuda_kernels.host.planner import costs
from nvfp4.cuda_kernels.host.planner.measured import fastest_measured, sizes_to_time
from nvfp4.cuda_kernels.host.planner.schedule import Card, Problem, make_schedule, planned_size, planned_sizes
from tests.support import EMULATED, Library, assert_bits, random_pair, random_stack, random_tensor, random_x

pytest.importorskip("numba_cuda")

from nvfp4._backends.gpu import tuned

K, N = 512, 1024
H100 = Card(132, 3084.0)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NVFP4_CACHE_DIR", str(tmp_path))
    yield tmp_path
    forget_the_times()


def forget_the_times():
    for forget in (tuned.times_of.cache_clear, tuned.schedule_of.cache_clear, signatures.forget_all):
        forget()


def empty(*shape, dtype="bfloat16"):
    return Library("cupy").module.empty(shape, dtype)


def block(rng, experts=0, gated=True, x_format=None, **options):
    make = partial(random_stack, rng, experts) if experts else partial(random_tensor, rng)
    make = partial(make, format="mxfp4" if x_format == "fp8" else "nvfp4")
    return nvfp4.pack(*(make(N, K) for _ in range(1 + gated)), **options), nvfp4.pack(make(K, N), **options)


@pytest.mark.lengthy
@pytest.mark.parametrize("backend", ["sm90", "sm80"])
def test_no_usual_call_of_any_length_compiles(rng, idle, backend):
    first, down = block(rng, backend=backend)
    nvfp4.warm_up(first, down, max_tokens=700)
    idle.late.clear()
    for m in (*range(1, 70), *range(70, 700, 9), 700):
        x = empty(m, K, dtype=("bfloat16", "float16", "float32")[m % 3])
        for given in (x, nvfp4.quantize(empty(m, K))):
            nvfp4.mlp(given, first, down)
            nvfp4.gemm(nvfp4.gate_up_swiglu(given, first), down)
    assert not idle.late
    assert len({spec.tile for spec in idle.ahead if hasattr(spec, "tile")}) > 3
    nvfp4.gate_up(empty(1, K), first)
    assert idle.late


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "geglu", "split_k": 1},
        {"activation": "relu2"},
        {"limit": 7.0, "alpha": 1.702, "out_dtype": "float32"},
        {"activation_format": "fp8"},
        {"activation_format": "nvfp4", "x_global_scale": 0.1, "hidden_global_scale": 0.2, "recipe": "vllm"},
    ],
    ids=str,
)
@pytest.mark.parametrize("experts", [0, 4])
def test_a_block_s_options_are_followed(rng, idle, options, experts):
    weights = block(rng, experts, options.get("activation") != "relu2", options.get("activation_format"))
    nvfp4.warm_up(*weights, max_tokens=150, dtype="bfloat16", top_k=2, **options)
    idle.late.clear()
    for m in range(1, 151, 7):
        if not experts:
            nvfp4.mlp(empty(m, K), *weights, **options)
            continue
        routing = (
            empty(m, 2, dtype=("int32", "int64")[m % 2]),
            empty(m, 2, dtype=("f4", "f2", "bfloat16")[m % 3]),
        )
        nvfp4.moe(empty(m, K), *weights, *routing, **options)
        nvfp4.mlp(empty(m, K), *weights, expert_offsets=empty(experts, dtype="int32"), **options)
    assert not idle.late
    assert "float16" not in {spec.x_dtype for spec in idle.ahead if hasattr(spec, "tile")}


def test_one_operation_can_be_named(rng, idle):
    w, options = block(rng)[0], {"out_dtype": "nvfp4", "out_global_scale": 0.5}
    nvfp4.warm_up(w, max_tokens=40, dtype=np.float16, op="gate_up", **options)
    idle.late.clear()
    for m in range(1, 41):
        nvfp4.gate_up(empty(m, K, dtype="float16"), w, **options)
    assert not idle.late


def test_it_shows_progress_only_while_there_is_work_and_runs_nothing(rng, idle, capsys):
    weights = [w for _ in range(3) for w in block(rng)]
    idle.driver.launched.clear()
    nvfp4.warm_up(*weights, max_tokens=20)
    assert f"{len(idle.ahead)}/{len(idle.ahead)}" in capsys.readouterr().err
    assert len(set(idle.ahead)) == len(idle.ahead) and not idle.driver.launched
    nvfp4.warm_up(*weights, max_tokens=20)
    assert not capsys.readouterr().err


def test_bad_arguments(rng, idle):
    first, down = block(rng)
    for error, words, weights, options in [
        (TypeError, "needs weights", [], {}),
        (TypeError, r"weights\[1\] is a QuantizedTensor", [first, random_tensor(rng, 8, 32)], {}),
        (ValueError, "max_tokens=0", [first], {"max_tokens": 0}),
        (TypeError, "top_k=1.5", [first], {"top_k": 1.5}),
        (ValueError, "dtype='int8' is unknown", [first], {"dtype": "int8"}),
        (ValueError, "activation='gelu' is unknown", [down], {"activation": "gelu"}),
        (TypeError, "max_token", [down], {"max_token": 4}),
        (ValueError, "split_k=9", [first, down], {"split_k": 9}),
        (ValueError, "gate and up pair", [first], {"op": "gemm"}),
    ]:
        with pytest.raises(error, match=words):
            nvfp4.warm_up(*weights, **options)
    assert not idle.ahead


def test_the_reference_backend_needs_nothing(rng, folder):
    nvfp4.warm_up(*block(rng, device="cpu"), tune=True)
    assert not list(folder.iterdir())


@pytest.mark.parametrize("most", [1, 63, 65, 1000, 8192, 70000])
def test_the_planned_sizes_stand_for_all(most):
    listed = list(planned_sizes(most))
    assert listed[-1] == most and len(listed) < 1500
    assert {planned_size(m) for m in range(1, most + 1)} == {planned_size(m) for m in listed}
    assert all(m <= planned_size(m) <= m + max(15, m / 256) for m in range(1, most + 1))
    timed = list(sizes_to_time(most))
    assert timed == sorted(set(timed)) and timed[-1] == most


@pytest.mark.lengthy
@pytest.mark.parametrize("backend", [pytest.param("sm120", marks=EMULATED)])
def test_kernels_are_really_built_and_then_run(rng, folder, backend):
    w = nvfp4.pack(weight := random_tensor(rng, 32, 64), backend=backend, emulate=True)
    nvfp4.warm_up(w, max_tokens=9, dtype="bfloat16")
    built, x = set(folder.iterdir()), random_x(rng, 9, 64)
    assert_bits(nvfp4.gemm(x, w), reference.gemm(x, weight, summation=nvfp4.plan(x, w).summation))
    assert set(folder.iterdir()) == built
    with pytest.raises(ValueError, match="emulated"):
        nvfp4.warm_up(w, tune=True)


def favour(tile, split_k):
    """Returns a clock by which one schedule is twice as fast as any other."""
    return lambda spec, grid: (
        500.0 if (str(getattr(spec, "tile", "")), grid[1]) == (tile, split_k) else 1000.0
    )


def test_tuning_is_followed_by_plan_by_replays_and_by_other_weights_and_processes(rng, idle, folder):
    w, other = block(rng)[0], block(rng)[0]
    x, small = empty(32, K), empty(1, K)
    before = nvfp4.plan(x, w)
    assert not before.tuned and (before.tile, before.split_k) != ((48, 128, 128), 2)
    nvfp4.gate_up_swiglu(x, other)
    idle.driver.clock = favour("48x128x128", 2)
    nvfp4.warm_up(w, max_tokens=32, tune=True, dtype="bfloat16")
    idle.late.clear()
    for _ in range(2):
        after = nvfp4.plan(x, other)
        assert (after.tuned, after.tile, after.split_k) == (True, (48, 128, 128), 2)
        assert after.summation.k_splits == (256,)
        nvfp4.gate_up_swiglu(x, other)
        assert str(idle.driver.launched[-1].tile) == "48x128x128"
        forget_the_times()
    assert nvfp4.plan(x, w, split_k=1).split_k == 1
    assert (
        not nvfp4.plan(empty(33, K), w).tuned and not nvfp4.plan(small, block(rng, backend="sm80")[0]).tuned
    )
    for m in range(1, 33):
        nvfp4.gate_up_swiglu(empty(m, K), w)
    assert not [spec for spec in idle.late if hasattr(spec, "tile")]

    idle.driver.launched.clear()
    nvfp4.warm_up(w, max_tokens=32, tune=True, dtype="bfloat16")
    assert not idle.driver.launched
    (stored,) = folder.glob("tuned-*")
    for damage in ("", "[]", json.dumps({"32": [["sm90", "3x3x3", 1, 1.0]]})):
        stored.write_text(damage)
        forget_the_times()
        assert nvfp4.plan(x, w) == before


@pytest.mark.parametrize(("experts", "activation_format"), [(4, None), (0, "nvfp4"), (4, "fp8")])
def test_experts_and_quantized_x_are_tuned_too(rng, idle, experts, activation_format):
    weights = block(rng, experts, x_format=activation_format)
    nvfp4.warm_up(
        *weights, max_tokens=8, top_k=2, tune=True, dtype="bfloat16", activation_format=activation_format
    )
    for w in weights:
        x, offsets = empty(8, w.shape[-1]), empty(experts, dtype="int32") if experts else None
        plan = nvfp4.plan(
            nvfp4.quantize(x, activation_format) if activation_format else x, w, expert_offsets=offsets
        )
        assert plan.tuned and (plan.split_k == 1 or not experts)


def test_a_time_is_carried_to_smaller_sizes_by_the_cost_model():
    def planned(m):
        return choose_schedule(Problem(m, 896, 4096), H100, FAMILIES["sm90"], None)

    def choice(m, rival_is_faster_by):
        timed, own = Problem(192, 896, 4096), planned(192)
        rival = FAMILIES["sm90"].tile("128x128x128"), 1
        time = 3 * costs.nanoseconds(timed, H100, own)
        times = {192: {(own.tile, own.split_k): time, rival: time / rival_is_faster_by}}
        found = fastest_measured(timed._replace(m=m), H100, planned(m), times, keep_split=False)
        return found, make_schedule(timed._replace(m=m), H100, *rival)

    assert choice(192, 1.01)[0] == planned(192)  # That is within the noise.
    assert len(set(choice(192, 1.05))) == 1
    assert planned(144).tile != planned(192).tile
    assert choice(144, 1.05)[0] == planned(144)
    assert len(set(choice(144, 2))) == 1
    assert choice(193, 2)[0] is None


@pytest.mark.gpu
@pytest.mark.parametrize("quantized", [False, True])
def test_tuned_calls_have_the_oracle_s_bits(rng, gpu_backend, monkeypatch, tmp_path, quantized):
    monkeypatch.setattr(tuned, "files", SimpleNamespace(directory=lambda: tmp_path, write=lambda *_: None))
    w = nvfp4.pack(*random_pair(rng, 4096, 2048), backend=gpu_backend)
    try:
        nvfp4.warm_up(w, max_tokens=48, tune=True, dtype="nvfp4" if quantized else "bfloat16")
        loaded = set(w._device._kernels)
        for m in (1, 7, 20, 48):
            report = nvfp4.verify(random_x(rng, m, 2048, "nvfp4" if quantized else "bfloat16"), w)
            assert report and report.plan.tuned
        assert not [spec for spec in w._device._kernels.keys() - loaded if hasattr(spec, "tile")]
    finally:
        forget_the_times()

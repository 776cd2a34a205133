import numpy as np
import pytest

import nvfp4
from nvfp4._api import verify as verify_module
from tests.support import random_pair, random_tensor, random_x


@pytest.mark.parametrize("op", ["gemm", "gate_up", "gate_up_swiglu"])
def test_right_results_pass(rng, backend, library, op):
    parts = [random_tensor(rng, 40, 528)] if op == "gemm" else random_pair(rng, 40, 528)
    bias = np.ones(40) if op == "gemm" else (None, np.ones(40))
    options = {"limit": 2, "alpha": 1.702, "beta": 1} if op == "gate_up_swiglu" else {}
    w, x = nvfp4.pack(*parts, bias=bias, backend=backend), library(random_x(rng, 6, 528))
    report = nvfp4.verify(x, w, op=op, split_k=2, **options)
    assert report.ok and report.first_mismatch is None
    assert report.checked == report.total == (480 if op == "gate_up" else 240)


def test_wrong_results_fail(rng, backend):
    x, (gate, up) = random_x(rng, 6, 128), random_pair(rng, 40, 128)
    w = nvfp4.pack(gate, up, backend=backend)
    right = nvfp4.gate_up_swiglu(x, w)
    swapped = nvfp4.gate_up_swiglu(x, nvfp4.pack(up, gate, backend=backend))
    up.scales[7, 3] ^= 0x40
    one_wrong_block = nvfp4.gate_up_swiglu(x, nvfp4.pack(gate, up, backend=backend))
    assert nvfp4.verify(x, w, result=right)
    for wrong in (np.zeros_like(right), (right * 1.25).astype(right.dtype), swapped, one_wrong_block):
        assert not nvfp4.verify(x, w, result=wrong)

    right.view(np.uint16)[4, 9] ^= 1
    report = nvfp4.verify(x, w, result=right)
    assert (
        report.mismatches == 1 and "1 of 240 values differ" in str(report) and "result[4, 9]" in str(report)
    )
    with pytest.raises(ValueError, match=r"gives 1 of bfloat16 \(6, 40\)"):
        nvfp4.verify(x, w, result=right.T)


@pytest.mark.too_big_to_emulate
def test_large_calls_are_sampled_up_to_their_edges(rng, backend, monkeypatch):
    monkeypatch.setattr(verify_module, "_PRODUCTS", 64 * 20 * 32)
    x, w = random_x(rng, 500, 32), nvfp4.pack(random_tensor(rng, 300, 32), backend=backend)
    report = nvfp4.verify(x, w)
    assert report.ok and 1000 < report.checked < 1600 and "sampled from 150,000" in str(report)
    for fault in (np.s_[-1, -1], np.s_[0, 0], np.s_[128:144, 64:96]):
        result = nvfp4.gemm(x, w)
        result[fault] = np.nan
        assert not nvfp4.verify(x, w, result=result)
    assert nvfp4.verify(x, w, rows=slice(None), cols=slice(None)).checked == 150_000


def test_weights_lost_in_packing_do_not_vouch_for_themselves(rng):
    w = nvfp4.pack(random_tensor(rng, 40, 64), backend="reference")
    w._parts[0].codes[...] = 0
    assert not nvfp4.verify(random_x(rng, 3, 64), w)

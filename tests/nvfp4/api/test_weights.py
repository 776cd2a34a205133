import copy
import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from nvfp4._api.quantize import expand
from nvfp4._backends import select
from tests.support import EMULATED, assert_bits, assert_same_tensor, random_pair, random_tensor, random_x


@pytest.mark.parametrize(("n", "k"), [(1, 16), (33, 80), (130, 576)])
def test_unpack_returns_the_same_bytes(rng, backend, library, n, k):
    pair = random_pair(rng, n, k)
    pair[0].scales[-1, -1] = 0x7F
    w = nvfp4.pack(*map(library, pair), backend=backend)
    assert (w.backend, w.shape, w.paired) == (backend, (n, k), True)
    single = nvfp4.unpack(nvfp4.pack(library(pair[0]), backend=backend))
    for back, original in zip((*nvfp4.unpack(w), single), (*pair, pair[0]), strict=True):
        assert library.owns(back.codes) and library.owns(back.scales)
        assert_same_tensor(back, original)


@pytest.mark.parametrize(
    "emulate", [pytest.param(False, marks=pytest.mark.gpu), pytest.param(True, marks=EMULATED)], ids=str
)
@pytest.mark.parametrize(
    ("format", "dtype", "k"),
    [
        ("nvfp4", "bfloat16", 80),
        ("nvfp4", "float32", 528),
        ("mxfp4", "float32", 96),
        ("fp4", "float16", 80),
        ("nf4", "bfloat16", 128),
    ],
)
def test_packed_weights_expand_to_the_oracle_s_values(rng, emulate, format, dtype, k):
    gate, up = random_pair(rng, 35, k, format)
    if format == "nvfp4":
        up = replace(up, global_scale=3.7, global_kind="divide")
        up.scales[-1, -3:] = 0, 1, 0x7F
    for parts in ([gate], [gate, up]):
        w = nvfp4.pack(*parts, backend="sm80", emulate=emulate)
        for part, q in enumerate(parts):
            assert_bits(expand(w, part, np.zeros(1, dtype)), reference.dequantize(q, dtype))


@pytest.mark.too_big_to_emulate
def test_a_weight_takes_four_and_a_half_bits(rng, backend):
    assert nvfp4.pack(*random_pair(rng, 1536, 576), backend=backend).nbytes * 8 == 2 * 1536 * 576 * 4.5


def test_packed_weights_are_a_private_copy(rng, backend, library):
    q, bias, x = library(random_tensor(rng, 8, 32)), library(np.ones(8, np.float32)), random_x(rng, 2, 32)
    w = nvfp4.pack(q, bias=bias, backend=backend)
    before = nvfp4.gemm(x, w)
    q.codes[...] = bias[...] = nvfp4.unpack(w).scales[...] = 0
    assert_bits(nvfp4.gemm(x, copy.deepcopy(w)), before)
    with pytest.raises(TypeError, match=r"store nvfp4\.unpack"):
        pickle.dumps(w)


def test_negative_scales_are_refused(rng, backend, library):
    gate, up = random_pair(rng, 40, 80)
    up.scales[37, 4] = 0xB8
    with pytest.raises(ValueError, match=r"up.scales\[37, 4\] is 0xb8"):
        nvfp4.pack(library(gate), library(up), backend=backend)


def test_bad_arguments(rng):
    q = random_tensor(rng, 8, 32)
    for arguments, options, error, message in [
        ([np.ones((8, 32))], {}, TypeError, "call nvfp4.quantize"),
        ([q, random_tensor(rng, 9, 32)], {}, ValueError, r"gate has shape \(8, 32\) and up \(9, 32\)"),
        ([nvfp4.quantize(np.ones(32))], {}, ValueError, "must be a matrix"),
        ([q], {"bias": np.ones(7)}, ValueError, "N=8 rows"),
        ([q, q], {"bias": np.ones(8)}, TypeError, "gate_bias, up_bias"),
        ([q], {"backend": "sm70"}, ValueError, "backend='sm70' is unknown"),
        ([q], {"backend": "sm90", "device": "cpu"}, ValueError, "does not run on"),
        ([q], {"backend": "reference", "device": 0}, ValueError, "does not run on"),
        ([q], {"device": "tpu"}, ValueError, "device='tpu' is unknown"),
        ([q], {"device": 99}, ValueError, "99"),
    ]:
        with pytest.raises(error, match=message):
            nvfp4.pack(*arguments, **options)


@pytest.mark.filterwarnings("error")
def test_with_no_gpu_auto_is_the_reference_and_sm90_is_refused(rng, monkeypatch):
    monkeypatch.setattr(select, "_gpu_present", lambda: False)
    assert nvfp4.pack(random_tensor(rng, 8, 32)).backend == "reference"
    with pytest.raises(ValueError, match="no NVIDIA GPU"):
        nvfp4.pack(random_tensor(rng, 8, 32), backend="sm90")


def test_an_unsupported_gpu_is_not_passed_over_silently(rng, monkeypatch):
    pytest.importorskip("cuda.bindings")
    from nvfp4.cuda_kernels.runtime import gpu

    volta = SimpleNamespace(name="V100", target="sm_70", capability=(7, 0))
    monkeypatch.setattr(select, "gpus", lambda: [volta])
    monkeypatch.setattr(gpu, "current_index", lambda: 0)
    monkeypatch.setattr(gpu, "get_gpu", lambda index: volta)
    with pytest.warns(UserWarning, match="no kernel for the V100"):
        assert nvfp4.pack(random_tensor(rng, 8, 32)).backend == "reference"
    with pytest.raises(ValueError, match="no kernel for the V100"):
        nvfp4.pack(random_tensor(rng, 8, 32), backend="sm90")


@pytest.mark.gpu
@pytest.mark.parametrize("device", [None, 0, "cuda", "cuda:0"])
def test_auto_uses_the_gpu(rng, device):
    w = nvfp4.pack(random_tensor(rng, 8, 32), device=device)
    major = select.gpus()[0].capability[0]
    assert (w.backend, w.device) == ({8: "sm80", 9: "sm90", 10: "sm100", 11: "sm100", 12: "sm120"}[major], 0)

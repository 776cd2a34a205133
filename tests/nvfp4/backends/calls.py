"""One call of each kind that has a way of its own to the GPU, for the tests of replays and lifetimes."""

from types import SimpleNamespace

import numpy as np

import nvfp4
from nvfp4 import QuantizedTensor
from nvfp4._backends import select
from nvfp4.reference.arrays import to_numpy
from nvfp4.reference.tensor import tensor_to_numpy
from tests.support import (
    assert_bits,
    assert_same_tensor,
    random_pair,
    random_stack,
    random_stacked_pair,
    random_tensor,
    random_x,
)

M, N, K, EXPERTS = 5, 96, 256, 3

CALLS = {
    "gemm": lambda w, a, **o: nvfp4.gemm(a.x, w.single, **o),
    "strided x": lambda w, a, **o: nvfp4.gemm(a.wide, w.single, **o),
    "quantized x": lambda w, a, **o: nvfp4.gemm(a.q, w.single, out_dtype="bfloat16", **o),
    "nvfp4 result": lambda w, a, **o: nvfp4.gate_up_swiglu(
        a.x, w.pair, out_dtype="nvfp4", out_global_scale=a.hidden_scale, **o
    ),
    "quantize": lambda w, a, **o: nvfp4.quantize(a.x, **o),
    "quantize groups": lambda w, a, **o: nvfp4.quantize(a.x, expert_offsets=a.ends, **o),
    "dequantize": lambda w, a, **o: nvfp4.dequantize(a.q, "bfloat16", **o),
    "mlp": lambda w, a, **o: nvfp4.mlp(a.x, w.pair, w.down, **o),
    "w4a4": lambda w, a, **o: nvfp4.mlp(a.x, w.pair, w.down, activation_format="nvfp4", **o),
    "calibrated w4a4": lambda w, a, **o: nvfp4.mlp(
        a.x,
        w.pair,
        w.down,
        activation_format="nvfp4",
        x_global_scale=a.scale,
        hidden_global_scale=a.hidden_scale,
        **o,
    ),
    "fp8 moe": lambda w, a, **o: nvfp4.moe(a.x, w.fp8_pairs, w.fp8_downs, a.ids, a.factors, **o),
    "grouped mlp": lambda w, a, **o: nvfp4.mlp(a.x, w.pairs, w.downs, expert_offsets=a.ends, **o),
    "moe": lambda w, a, **o: nvfp4.moe(a.x, w.pairs, w.downs, a.ids, a.factors, **o),
}


def packed(put):
    """Weights in the memory of the library that `put` moves arrays to."""
    rng = np.random.default_rng(1)
    parts = {
        "single": [random_tensor(rng, N, K)],
        "pair": random_pair(rng, N, K),
        "down": [random_tensor(rng, K, N)],
        "pairs": random_stacked_pair(rng, EXPERTS, N, K),
        "downs": [random_stack(rng, EXPERTS, K, N)],
    }

    class Weights:
        """It packs only what a call asks for."""

        def __getattr__(self, name):
            compute, _, part = name.rpartition("_")
            hopper = select.backend_for(select.gpus()[0]) == "sm90"  # Other cards repeat the 16-bit call.
            setattr(self, name, nvfp4.pack(*map(put, parts[part]), compute=(hopper and compute) or None))
            return getattr(self, name)

    return Weights()


def host_arrays(seed):
    rng = np.random.default_rng(seed)
    q = random_x(rng, M, K, "nvfp4")
    return {
        "x": random_x(rng, M, K),
        "wide": random_x(rng, M, 2 * K),
        "codes": q.codes,
        "scales": q.scales,
        "scale": np.float32([rng.uniform(0.002, 0.004)]),
        "hidden_scale": np.float32([rng.uniform(0.002, 0.004)]),
        "ends": np.sort(rng.integers(0, M + 1, EXPERTS)).astype(np.int32),
        "ids": rng.integers(-1, EXPERTS, (M, 2), np.int32),
        "factors": rng.random((M, 2), np.float32),
    }


def arguments(arrays):
    a = SimpleNamespace(**arrays)
    a.q = QuantizedTensor(a.codes, a.scales, a.scale)
    a.wide = a.wide[:, K:]
    return a


def on(put, seed):
    return {name: put(array) for name, array in host_arrays(seed).items()}


_EXPECTED = {}


def check(result, name, w, seed):
    """Requires the bits of the same call on NumPy arrays, which is neither replayed nor left on a stream."""
    key = name, seed, w.single._device.name
    if key not in _EXPECTED:
        _EXPECTED[key] = CALLS[name](w, arguments(host_arrays(seed)))
    if isinstance(result, QuantizedTensor):
        assert_same_tensor(tensor_to_numpy(result), _EXPECTED[key])
    else:
        assert_bits(to_numpy(result), _EXPECTED[key])

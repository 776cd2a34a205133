"""Inputs and comparisons that many tests share."""

import importlib.util
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import nvfp4
from nvfp4 import QuantizedTensor, reference
from nvfp4.reference.arrays import to_numpy
from nvfp4.reference.formats import FORMATS

ROOT = Path(__file__).parents[1]
RECIPES = ["modelopt", "compressed_tensors", "torchao", "transformer_engine", "vllm"]
OTHER_RECIPES = [
    *(("mxfp4", rule) for rule in ("floor", "rceil", "even")),
    *((format, None) for format in ("fp4", "fp8", "nf4")),
]
DTYPES = ["bfloat16", "float16", "float32"]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
# These pass the edge of a split, and end as early as the format allows.
RAGGED_K = {"nvfp4": 272, "mxfp4": 288, "fp4": 272, "nf4": 320}
SCALE_ONE = 0x38
LIBRARIES = {"numpy": False, "torch-cpu": False, "cupy": True, "torch-cuda": True}  # whether on a GPU

needs_toolchain = pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda"), reason="needs the cuda extra"
)
EMULATED = [pytest.mark.emulated, needs_toolchain]


class Library:
    """Moves NumPy test data into an array library."""

    def __init__(self, name):
        self.name, self.on_gpu = name, LIBRARIES[name]
        self.module = pytest.importorskip(name.split("-")[0])
        if name == "torch-cuda" and not self.module.cuda.is_available():
            pytest.skip("this torch has no CUDA")

    def __call__(self, x):
        if isinstance(x, QuantizedTensor):
            return replace(x, codes=self(x.codes), scales=self(x.scales))
        x = np.array(x, order="C")
        if not self.name.startswith("torch"):
            return self.module.asarray(x)
        tensor = self.module.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(self.module, x.dtype.name))
        return tensor.cuda() if self.on_gpu else tensor

    def owns(self, x):
        example = self(np.zeros(1, np.float32))
        return type(x) is type(example) and x.device == example.device


def assert_bits(actual, expected):
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wrong = actual.view(f"u{actual.itemsize}") != expected.view(f"u{actual.itemsize}")
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        pytest.fail(f"{wrong.sum()} of {wrong.size} differ; at {at} got {actual[at]!r}, not {expected[at]!r}")


def assert_same_tensor(actual, expected):
    assert_bits(actual.scales, expected.scales)
    assert_bits(actual.codes, expected.codes)
    assert_bits(to_numpy(actual.global_scale).reshape(expected.global_scale.shape), expected.global_scale)
    assert (actual.global_kind, actual.format) == (expected.global_kind, expected.format)
    assert actual.shape == expected.shape
    if actual.expert_offsets is not None or expected.expert_offsets is not None:
        assert_bits(actual.expert_offsets, expected.expert_offsets)


def random_tensor(rng, rows, k, global_scale=None, kind="multiply", format="nvfp4"):
    """Every code and every scale that all kernels take is equally likely. Products come out near 1."""
    codes_shape, scales_shape = FORMATS[format].shapes((rows, k))
    codes = rng.integers(0, 256, codes_shape, dtype=np.uint8)
    if format == "fp8":
        codes[codes & 0x7F == 0x7F] = 0
    if format == "nf4":
        scales = np.ldexp(rng.uniform(-0.2, 1, scales_shape), rng.integers(-20, 12, scales_shape)).astype(
            "f4"
        )
    else:
        scales = rng.integers(*((104, 141) if format == "mxfp4" else (0, 0x7F)), scales_shape, dtype=np.uint8)
    if global_scale is None:
        global_scale = rng.uniform(0.5, 2) / ({"fp4": 3, "mxfp4": 4000}.get(format, 200) * k**0.5)
    stored = global_scale if kind == "multiply" else 1 / global_scale
    return QuantizedTensor(codes, scales, stored, format=format, global_kind=kind)


def random_pair(rng, n, k, format="nvfp4"):
    return tuple(random_tensor(rng, n, k, kind=kind, format=format) for kind in ("multiply", "divide"))


def random_stack(rng, experts, n, k, kind="multiply", format="nvfp4"):
    return nvfp4.stack([random_tensor(rng, n, k, kind=kind, format=format) for _ in range(experts)])


def random_stacked_pair(rng, experts, n, k, format="nvfp4"):
    return tuple(random_stack(rng, experts, n, k, kind, format) for kind in ("multiply", "divide"))


def random_x(rng, m, k, dtype="bfloat16"):
    if dtype in FORMATS:
        return random_tensor(rng, m, k, {"fp4": 0.3, "mxfp4": 2e-4}.get(dtype, 0.0043), format=dtype)
    return rng.standard_normal((m, k), np.float32).astype(dtype)


def values_at_ties(rng, rows):
    """float32 x and options for `quantize`. Each row has its own global scale, and a block for each nudge."""
    g = np.ldexp(rng.uniform(1, 2, rows), np.linspace(-149, 126, rows).astype(int)).astype(np.float32)
    with np.errstate(over="ignore"):
        step = reference.decode_e4m3(rng.integers(1, 0x7F, (rows, 1, 1))) * g[:, None, None]
        ties = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
        x = (np.concatenate([[6], ties, -ties, [-(2.0**-150)]]) * step).astype(np.float32)
    bits = np.minimum(np.abs(x), np.float32(3e38)).view(np.int32) + np.arange(-2, 3, dtype=np.int32)[:, None]
    x = np.copysign(np.maximum(bits, 0).view(np.float32), x).reshape(rows, -1)
    return x, {"global_scale": g, "expert_offsets": np.arange(rows) + 1}


def awkward_values(rng, rows, dtype):
    """[rows, 64]: rows of every magnitude, then zeros, ties and values that are not numbers."""
    limits = ml_dtypes.finfo("float32" if dtype == "float64" else dtype)
    exponents = np.linspace(limits.minexp - limits.nmant, limits.maxexp - 1, rows).astype(int)
    x = np.ldexp(rng.uniform(-1.99, 1.99, (rows, 64)), rng.permutation(exponents)[:, None])
    x[0], x[1], x[2], x[3] = 0, -0.0, np.arange(-32, 32) % 49 * 0.25 - 6, np.arange(64) * 2.0**-10
    x[4, 5], x[5, 60], x[6, 7] = np.nan, -np.inf, -0.0
    return x.astype(dtype)


def exact_tensor(values, scale=SCALE_ONE, global_scale=1.0, kind="multiply"):
    """A tensor whose codes are exactly `values`."""
    values = np.asarray(values, np.float32)
    codes = np.argmax(values[..., None] == np.float32(E2M1), -1).astype(np.uint8)
    assert np.array_equal(np.float32(E2M1)[codes], values)
    scales = np.broadcast_to(np.uint8(scale), (*values.shape[:-1], values.shape[-1] // 16)).copy()
    return QuantizedTensor(codes[..., 0::2] | codes[..., 1::2] << 4, scales, global_scale, global_kind=kind)


def every_product(format, scales):
    """Weights [len(scales), 32], in which each row has one of these scale bytes, and every code twice."""
    codes = np.tile(reference.pack_nibbles(np.arange(32) % 16), (len(scales), 1))
    return QuantizedTensor(
        codes, np.uint8(scales)[:, None].repeat(32 // FORMATS[format].block, 1), format=format
    )


def run_and_compare(op, x, parts, backend, bias=None, split_k=None, **options):
    """Runs an operation, and requires the oracle's bits. `backend` is a name or a Rig."""
    w = (
        nvfp4.pack(*parts, bias=bias, backend=backend)
        if isinstance(backend, str)
        else backend.pack(parts, bias)
    )
    actual = getattr(nvfp4, op)(x, w, split_k=split_k, **options)
    summation = nvfp4.plan(x, w, op=op, split_k=split_k, **options).summation
    expected = getattr(reference, op)(x, *parts, bias=bias, summation=summation, **options)
    for got, wanted in zip(actual, expected, strict=True) if op == "gate_up" else [(actual, expected)]:
        (assert_same_tensor if isinstance(wanted, QuantizedTensor) else assert_bits)(got, wanted)
    return actual


def python(*arguments, **environment):
    """A fresh interpreter on this checkout."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in environment.items()}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def output_of(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out.strip()

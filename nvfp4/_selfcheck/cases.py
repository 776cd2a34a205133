"""The self-check's cases. Each returns None, or says what was wrong."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from nvfp4 import reference
from nvfp4._api.stack import stack
from nvfp4._api.verify import verify
from nvfp4._backends.gpu.memory import HostMemory
from nvfp4._backends.gpu.quantize import quantize_in
from nvfp4._backends.gpu.weights import PinnedWeights
from nvfp4._backends.select import BACKENDS
from nvfp4._core.interop import Origin
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.host.tiles.base import BlockScaledTile
from nvfp4.cuda_kernels.runtime.device import Device
from nvfp4.reference.formats import BLOCK, E4M3_NAN, FORMATS
from nvfp4.reference.operations import OPERATIONS, Operation
from nvfp4.reference.quantization import check_request
from nvfp4.reference.recipes import RECIPES
from nvfp4.reference.tensor import QuantizedTensor

Case = tuple[str, Callable[[], str | None]]

# Each K is ragged, and long enough for a pipeline's ring to wrap.
_K = {"nvfp4": 592, "mxfp4": 544, "fp4": 560, "nf4": 576}
_SMS = 2  # With so few SMs, each CTA takes several tiles.
_SWIGLU = Operation(2, "swiglu")


def _any_bytes(
    rng: np.random.Generator, rows: int, k: int, global_scale: float, format: str
) -> QuantizedTensor:
    codes_shape, scales_shape = FORMATS[format].shapes((rows, k))
    codes = rng.integers(0, 256, codes_shape, np.uint8)
    if format == "fp8":
        codes[codes & E4M3_NAN == E4M3_NAN] = 0
    low, high = (112, 136) if format == "mxfp4" else (0, E4M3_NAN)
    scales = rng.uniform(low, high, scales_shape).astype(FORMATS[format].scale_dtype)
    return QuantizedTensor(codes, scales, global_scale, format=format)


def _gemm(
    backend: str, device: Device, tile: Tile, op: Operation, x_dtype: str, format: str, extras: bool
) -> str | None:
    """Checks two ragged tiles each way, with K whole and split. `extras` adds a bias, a clamp and odd N."""
    rng, k = np.random.default_rng(0), _K[format]
    m, n = tile.tokens + 3, tile.rows // op.weights + 18 + extras
    parts = [_any_bytes(rng, n, k, scale, format) for scale in (2e-4, 3e-4)[: op.weights]]
    x = (
        _any_bytes(rng, m, k, 0.0043, x_dtype)
        if x_dtype in FORMATS
        else rng.standard_normal((m, k)).astype(x_dtype)
    )
    biases = [rng.standard_normal(n, np.float32) if extras else None for _ in parts]
    options: dict[str, Any] = (
        {"limit": 1.1, "alpha": 1.702, "beta": 1} if extras and op.default_parameters else {}
    )
    w = PinnedWeights(backend, device, parts, tile, biases, _SMS)
    for split_k in {1, min(3, tile.max_split)}:
        report = verify(x, w, op=op.function, activation=op.activation, split_k=split_k, **options)
        if not report:
            return f"with split_k={split_k}, {report}"
    unpacked = w._unpack(Origin("numpy"))
    same = all(_same_bytes(got, given) for got, given in zip(unpacked, parts, strict=True))
    return None if same else "unpack does not return the bytes that were packed"


def _experts(backend: str, device: Device, tile: Tile, x_dtype: str) -> str | None:
    """Checks ragged groups with a global scale each, and NVFP4 results."""
    rng, offsets = np.random.default_rng(0), np.cumsum([tile.tokens + 1, 0, 3])
    k = _K["nvfp4"]
    parts = [
        stack([_any_bytes(rng, 32, k, scale * expert, "nvfp4") for expert in (1, 2, 3)])
        for scale in (2e-4, 3e-4)
    ]
    x = rng.standard_normal((offsets[-1] + 2, k)).astype("bfloat16")
    given = reference.quantize(x, expert_offsets=offsets) if x_dtype == "nvfp4" else x
    w = PinnedWeights(backend, device, parts, tile, sms=_SMS)
    report = verify(given, w, expert_offsets=offsets, out_dtype="nvfp4", out_global_scale=[0.004, 1, 0.05])
    return None if report else str(report)


def _same_bytes(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    return np.array_equal(a.codes, b.codes) and np.array_equal(a.scales, b.scales)


def _quantizer(backend: str, device: Device, recipe: str, method: str = "nearest") -> str | None:
    """Checks blocks of every magnitude, and blocks with a scale of 1 that hold every tie and both zeros."""
    rng = np.random.default_rng(0)
    x = np.ldexp(rng.standard_normal((256, BLOCK)), rng.integers(-14, 13, (256, 1)))
    x[:8] = np.append(
        np.arange(-60, 60).reshape(8, -1) % 25 * 0.25 * rng.choice([-1, 1], (8, 15)), [[6]] * 8, 1
    )
    x[8], x[9, 3] = 0, np.nan
    x = x.astype("bfloat16")
    request = check_request(x, "nvfp4", recipe, None, 1.0, "multiply")._replace(method=method)
    hardware_cvt = BACKENDS[backend].layout.block_scaled
    got = quantize_in(HostMemory(device, None), x, Origin("numpy"), request, False, hardware_cvt)
    expected = reference.quantize(x, recipe=recipe, method=method, global_scale=1.0, check_finite=False)
    return None if _same_bytes(got, expected) else "its bytes differ from the oracle's"


def _other_format(backend: str, device: Device, format: str, full: bool) -> Iterator[Case]:
    """Lists every tile of a block-scaled kernel with each kind of quantized x, and some 16-bit tiles."""
    halves = [tile for tile in BACKENDS[backend].family_for(None).tiles if tile.takes(format)]
    runs = [
        (tile, x)
        for family in BACKENDS[backend].families
        if family.block_scaled
        for x in FORMATS[format].x_formats
        for tile in family.tiles_for(x)
    ]
    runs += zip((halves[0], halves[-1]) if full else halves[:1], ("bfloat16", "float16"), strict=False)
    for tile, x in runs:
        name = f"{format} weights, {tile.family} tile {tile}, {x} x"
        yield name, partial(_gemm, backend, device, tile, _SWIGLU, x, format, False)


def _nvfp4(backend: str, device: Device, full: bool) -> Iterator[Case]:
    """Lists the cases for NVFP4 weights. The short list has every tile of the backend's own kernel."""

    def gemm(tile: Tile, op: Operation = _SWIGLU, x_dtype: str = "bfloat16", extras: bool = False) -> Case:
        x_dtype = "nvfp4" if isinstance(tile, BlockScaledTile) else x_dtype
        name = f"{op.name}, {tile.family} tile {tile}, {x_dtype} x" + (", with bias" if extras else "")
        return name, partial(_gemm, backend, device, tile, op, x_dtype, "nvfp4", extras)

    def experts(tile: Tile) -> Case:
        x_dtype = "nvfp4" if isinstance(tile, BlockScaledTile) else "bfloat16"
        name = f"experts with NVFP4 results, {tile.family} tile {tile}, {x_dtype} x"
        return name, partial(_experts, backend, device, tile, x_dtype)

    quantizers: list[Case] = [
        (f"quantize, {recipe}", partial(_quantizer, backend, device, recipe)) for recipe in RECIPES
    ]
    quantizers.append(("quantize, search", partial(_quantizer, backend, device, "modelopt", "search")))
    first, *others = BACKENDS[backend].families
    own, borrowed = first.tiles, tuple(tile for family in others for tile in family.tiles)
    yield from (quantizers[0], *map(gemm, own + borrowed[:1]), experts(own[0]))
    if full:
        yield from (
            *quantizers[1:],
            *map(gemm, borrowed[1:]),
            *(experts(tile) for tile in own[1:] + borrowed[:1] if tile.takes_experts),
        )
        ops = cycle(OPERATIONS.values())  # Every backend has at least as many tiles.
        x_dtypes = cycle(["float16"] if borrowed else ["float16", "nvfp4"])
        yield from (gemm(tile, next(ops), next(x_dtypes), extras=True) for tile in own + borrowed)


def cases(backend: str, device: Device, format: str, full: bool) -> Iterator[Case]:
    """Lists the short or the full check for weights of one format."""
    return (
        _nvfp4(backend, device, full) if format == "nvfp4" else _other_format(backend, device, format, full)
    )

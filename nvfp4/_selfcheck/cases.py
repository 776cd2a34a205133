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
from nvfp4._backends.select import BACKENDS, has_run
from nvfp4._core.interop import Origin
from nvfp4._selfcheck.shapes import SMS, shapes
from nvfp4.cuda_kernels.host.families import Family
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.runtime.device import Device
from nvfp4.reference.encoders import ENCODERS, recipe_name
from nvfp4.reference.formats import BLOCK, E4M3_NAN, FORMATS
from nvfp4.reference.operations import OPERATIONS, Operation
from nvfp4.reference.quantization import check_request
from nvfp4.reference.tensor import QuantizedTensor

Case = tuple[str, Callable[[], str | None]]

_EXPERT_K = 576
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
    backend: str,
    device: Device,
    tile: Tile,
    op: Operation,
    x_dtype: str,
    format: str,
    k_tail: int,
    extras: bool,
) -> str | None:
    """Checks one kernel on each of its tile's shapes.

    `extras` adds a bias, a clamp and odd N, and takes the default plan's decoder.
    """
    rng = np.random.default_rng(0)
    options: dict[str, Any] = (
        {"limit": 1.1, "alpha": 1.702, "beta": 1} if extras and op.default_parameters else {}
    )
    for m, rows, k, split_k in shapes(tile, k_tail):
        n = rows // op.weights + extras
        parts = [_any_bytes(rng, n, k, scale, format) for scale in (2e-4, 3e-4)[: op.weights]]
        x = (
            _any_bytes(rng, m, k, 0.0043, x_dtype)
            if x_dtype in FORMATS
            else rng.standard_normal((m, k)).astype(x_dtype)
        )
        biases = [rng.standard_normal(n, np.float32) if extras else None for _ in parts]
        w = PinnedWeights(backend, device, parts, tile, biases, SMS)
        w.split_k, options["split_k"] = split_k, None if extras else split_k
        report = verify(x, w, op=op.function, activation=op.activation, **options)
        if not report:
            return f"with M={m}, N={n}, K={k} and split_k={report.plan.split_k}, {report}"
        if split_k == 1 and not all(map(_same_bytes, w._unpack(Origin("numpy")), parts)):
            return "unpack does not return the bytes that were packed"
    return None


def _experts(backend: str, device: Device, tile: Tile, x_dtype: str, k_tail: int) -> str | None:
    """Checks ragged groups with a global scale each, and NVFP4 results."""
    rng, offsets = np.random.default_rng(0), np.cumsum([tile.tokens + 1, 0, 3])
    k = _EXPERT_K + k_tail
    parts = [
        stack([_any_bytes(rng, 32, k, scale * expert, "nvfp4") for expert in (1, 2, 3)])
        for scale in (2e-4, 3e-4)
    ]
    x = rng.standard_normal((offsets[-1] + 2, k)).astype("bfloat16")
    given = reference.quantize(x, expert_offsets=offsets) if x_dtype == "nvfp4" else x
    w = PinnedWeights(backend, device, parts, tile, sms=SMS)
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
    x = x.astype("bfloat16").reshape(-1, CHUNK_K)
    format = ENCODERS[recipe].format
    global_scale = 1.0 if FORMATS[format].has_global_scale else None
    request = check_request(x, format, recipe, None, global_scale, "multiply")._replace(method=method)
    hardware_cvt = BACKENDS[backend].layout.block_scaled
    got = quantize_in(HostMemory(device, None), x, Origin("numpy"), request, False, hardware_cvt)
    expected = reference.quantize(
        x, format, recipe=recipe, method=method, global_scale=global_scale, check_finite=False
    )
    return None if _same_bytes(got, expected) else "its bytes differ from the oracle's"


def _tiles(family: Family, device: Device, format: str, x_format: str | None) -> list[Tile]:
    """Returns the tiles to check. A kernel that has run elsewhere is spared its shorter forms."""
    tiles = family.tiles if has_run(family) else family.tiles_for(x_format)
    return [tile for tile in tiles if tile.takes(format) and tile.ctas <= device.max_cluster]


def _gemms(backend: str, device: Device, format: str, full: bool) -> Iterator[Case]:
    """Lists the GEMMs. The short list has each tile of the backend's own kernels, and one portable tile."""
    ragged = (FORMATS[format].block or BLOCK) % CHUNK_K  # K ends as early in a chunk as the format allows.
    ops = cycle(OPERATIONS.values())  # Every backend has at least as many tiles.

    def gemm(tile: Tile, x: str, k_tail: int, op: Operation = _SWIGLU, extras: bool = False) -> Case:
        name = f"{op.name}, {format} weights, {tile.family} tile {tile}, {x} x, K = 64n + {k_tail}"
        run = partial(_gemm, backend, device, tile, op, x, format, k_tail, extras)
        return name + ", with bias" * extras, run

    def experts(tile: Tile, x: str, k_tail: int) -> Case:
        name = f"experts with NVFP4 results, {tile.family} tile {tile}, {x} x"
        return name, partial(_experts, backend, device, tile, x, k_tail)

    families = BACKENDS[backend].families
    for family in families:
        own = family.tiles[0].backend == backend
        every_tile = not has_run(family) or (format == "nvfp4" and (own or full))
        for x_format in FORMATS[format].x_formats if family.block_scaled else [None]:
            tiles, x = _tiles(family, device, format, x_format), x_format or "bfloat16"
            # NVFP4 x is read in place if K is whole chunks, and any other K takes another form of the kernel.
            k_tail = 0 if x == "nvfp4" else ragged
            yield from (gemm(tile, x, k_tail) for tile in (tiles if every_tile else tiles[:1]))
            if k_tail != ragged:
                yield from (gemm(tile, x, ragged) for tile in tiles[:1])
            if format != "nvfp4":
                yield from (gemm(tile, "float16", ragged) for tile in tiles[-1:] if full and not x_format)
                continue
            grouped = [tile for tile in tiles if tile.takes_experts]
            if own or full:
                yield from (experts(tile, x, k_tail) for tile in (grouped if own and full else grouped[:1]))
            if full:
                # NVFP4 x goes to the backend's first kernel, which decodes it if it takes only floats.
                quantized = ["fp8"] if family.compute else ["nvfp4"] * (family is families[0])
                others = cycle([x_format or "float16", *quantized])
                yield from (gemm(tile, next(others), ragged, next(ops), extras=True) for tile in tiles)


def _recipes(format: str, full: bool) -> list[str]:
    """Returns the recipes to check. NVFP4's verdict decides how every format is quantized, so it has all."""
    formats = set(FORMATS) if format == "nvfp4" else {format, *FORMATS[format].x_formats}
    return [
        recipe
        for recipe, encoder in ENCODERS.items()
        if encoder.format in formats - {"nf4"}  # NF4's quantizer is the same on every card.
        and (full or recipe == recipe_name(None, encoder.format))
    ]


def cases(backend: str, device: Device, format: str, full: bool) -> Iterator[Case]:
    """Lists the short or the full check for weights of one format."""
    quantizers: list[Case] = [
        (f"quantize to {ENCODERS[recipe].format} by {recipe}", partial(_quantizer, backend, device, recipe))
        for recipe in _recipes(format, full)
    ]
    if full and format == "nvfp4":
        quantizers.append(("quantize by search", partial(_quantizer, backend, device, "modelopt", "search")))
    yield from (*quantizers[:1], *_gemms(backend, device, format, full), *quantizers[1:])

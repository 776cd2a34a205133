import numpy as np
import pytest

import nvfp4
from nvfp4.reference.arrays import dtype_name, to_numpy
from tests.support import Library, assert_bits


def by_offsets(scales, padding=0):
    """The layout as NVIDIA defines it, one byte offset for each scale."""
    *leading, rows, columns = scales.shape
    r, c = np.indices((rows, columns))
    across = (columns + 3) // 4
    flat = np.full((*leading, (rows + 127) // 128 * across * 512), padding, np.uint8)
    flat[..., 512 * (r // 128 * across + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scales
    return flat


@pytest.mark.parametrize(("at", "offset"), [((1, 0), 16), ((32, 0), 4), ((0, 4), 512), ((129, 4), 1552)])
def test_known_offsets(at, offset):
    scales, flat = np.zeros((130, 5), np.uint8), np.zeros(2048, np.uint8)
    scales[at] = flat[offset] = 7
    assert_bits(nvfp4.swizzle_scales(scales), flat)
    assert_bits(nvfp4.unswizzle_scales(flat, (130, 5)), scales)


@pytest.mark.parametrize(
    "shape",
    [(1, 1), (128, 4), (127, 3), (300, 21), (3, 144, 6), (2, 3, 100, 9), (0, 4), (5, 0), (0, 9, 4)],
    ids=str,
)
def test_both_directions_follow_the_offsets(rng, library, shape):
    scales = rng.integers(1, 256, shape, np.uint8)
    swizzled = nvfp4.swizzle_scales(library(scales))
    restored = nvfp4.unswizzle_scales(library(by_offsets(scales, padding=0x7F)), shape)
    assert library.owns(swizzled) and library.owns(restored)
    assert_bits(swizzled, by_offsets(scales))
    assert_bits(restored, scales)


@pytest.mark.parametrize(
    ("shape", "held"),
    [
        ((130, 5), (256, 8)),
        ((130, 5), (64, 32)),
        ((1, 130, 5), (2048,)),
        ((3, 130, 5), (3, 256, 8)),
        ((3, 130, 5), (3, 64, 32)),
        ((3, 130, 5), (768, 8)),
        ((3, 130, 5), (6144,)),
        ((2, 128, 5), (2, 32, 32)),
        ((2, 100, 4), (2, 128, 4)),
    ],
    ids=str,
)
def test_the_shapes_that_libraries_hold(rng, library, shape, held):
    scales = rng.integers(0, 256, shape, np.uint8)
    assert_bits(nvfp4.unswizzle_scales(library(by_offsets(scales).reshape(held)), shape), scales)


@pytest.mark.parametrize("name", ["numpy", "torch-cpu", pytest.param("torch-cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e8m0fnu"])
def test_the_dtype_and_every_byte_are_kept(name, dtype):
    library, scales = Library(name), np.arange(256, dtype=np.uint8).reshape(128, 2)
    swizzled = nvfp4.swizzle_scales(library(scales.view(dtype)))
    restored = nvfp4.unswizzle_scales(swizzled, scales.shape)
    assert dtype_name(swizzled.dtype) == dtype_name(restored.dtype) == dtype
    assert_bits(swizzled.view(library.module.uint8), by_offsets(scales))
    assert_bits(restored.view(library.module.uint8), scales)


def test_views_are_read_by_value_and_results_are_new(rng, library):
    scales = rng.integers(0, 256, (128, 4), np.uint8)
    view, strided = library(scales.T).T, library(np.repeat(by_offsets(scales), 2))[::2]
    swizzled, restored = nvfp4.swizzle_scales(view), nvfp4.unswizzle_scales(strided, (128, 4))
    view[...] = strided[...] = 0
    assert_bits(swizzled, by_offsets(scales))
    assert_bits(restored, scales)
    assert to_numpy(restored).flags.c_contiguous


@pytest.mark.parametrize(
    ("held", "shape", "error", "message"),
    [
        ((650,), (130, 5), ValueError, r"\(650,\).*\(2048,\), \(256, 8\), \(64, 32\)"),
        ((8, 256), (130, 5), ValueError, r"has shape \(8, 256\)"),
        ((512,), (3, 10, 4), ValueError, "one matrix of 30 rows"),
        ((1024,), (2, 100, 4), ValueError, r"ambiguous.*\(2, 512\).*200 rows"),
        ((256, 4), (2, 100, 4), ValueError, "ambiguous"),
        ((2, 32, 16), (2, 100, 4), ValueError, "ambiguous"),
        ((512,), (4,), ValueError, "two or more"),
        ((0,), (-1, 4), ValueError, "none negative"),
        ((512,), 128, TypeError, "shape=128"),
        ((512,), (128, 4.0), TypeError, "integers"),
    ],
)
def test_bad_shapes(held, shape, error, message):
    with pytest.raises(error, match=message):
        nvfp4.unswizzle_scales(np.zeros(held, np.uint8), shape)


def test_bad_scales():
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        nvfp4.swizzle_scales(np.zeros(4, np.uint8))
    with pytest.raises(TypeError, match="dtype float32"):
        nvfp4.swizzle_scales(np.zeros((4, 4), np.float32))
    with pytest.raises(TypeError, match="is a list"):
        nvfp4.unswizzle_scales([0] * 512, (1, 1))


def test_cutlass_offsets(rng, golden):
    tables = np.load(golden / "layouts/global_scales.npz")
    names = [name for name in tables if not name.endswith("_bytes")]
    assert names
    for name in names:
        scales = rng.integers(1, 256, tables[name].shape, np.uint8)
        flat = np.zeros(tables[f"{name}_bytes"].item(), np.uint8)
        flat[tables[name]] = scales
        assert_bits(nvfp4.swizzle_scales(scales), flat)
        assert_bits(nvfp4.unswizzle_scales(flat, scales.shape), scales)


def test_torchao_bytes(golden):
    files = [np.load(path) for path in (golden / "quant").rglob("*.npz")]
    pairs = [(f[key.removesuffix("_128x4")], f[key]) for f in files for key in f if key.endswith("_128x4")]
    assert pairs
    for scales, flat in pairs:
        assert_bits(nvfp4.swizzle_scales(scales), flat)
        assert_bits(nvfp4.unswizzle_scales(flat, scales.shape), scales)

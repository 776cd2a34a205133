"""Dumps are built here from the instructions' formulas, never from the layouts that read them."""

import ml_dtypes
import numpy as np
import pytest

from nvfp4 import layout
from nvfp4.layout import Capture, compare
from nvfp4.reference.emulator import fragments

LANE, REGISTER = np.arange(32)[:, None], np.arange(8)
GFX12 = REGISTER + 8 * (LANE >> 4), LANE & 15
MMA = fragments.d_coordinates(16)
F32, F16 = layout.mma("d", shape=(16, 16)), layout.wmma_gfx12("float16")


def dump(matrices, cells, dtype=np.float32):
    """[slot, lane, value]."""
    return np.ascontiguousarray(matrices[..., *cells].astype(dtype))


@pytest.fixture
def matrices(rng):
    return rng.standard_normal((3, 16, 16), np.float32)


def test_float32_against_transposed_float16_pairs(matrices):
    packed = dump(matrices.swapaxes(1, 2), GFX12, np.float16).view(np.uint32)
    a = Capture(dump(matrices, MMA), F32)
    result = compare(a, Capture(packed, F16.T))
    assert result and (result.checked, result.mismatched, result.dtype) == (768, 0, "float16")
    assert compare(a, Capture(packed, F16)).hint == "They match if one is transposed."

    packed[2, 19, 1] ^= 1 << 16  # value 3 of lane 19: row 11, column 3 of the transpose
    result = compare(a, Capture(packed, F16.T))
    assert not result and (result.mismatched, result.hint) == (1, None)
    (bad,) = result.first
    assert bad[:4] == (2, 3, 11, ((13, 5, 0), (19, 1, 2)))
    assert bad.values == (matrices[2, 3, 11], packed.view(np.float16)[2, 19, 3])
    assert np.argwhere(result.mask).tolist() == [[2, 3, 11]]
    assert "in lane 13 register 5; " in str(result) and "lane 19 register 1[31:16]" in str(result)
    assert "1 of 256 differ in slot 2" in str(result.draw()) and "*T13:r5" in str(result.draw())


def test_only_the_first_few_are_listed(matrices):
    result = compare(Capture(dump(matrices, MMA), F32), Capture(dump(-matrices, MMA), F32), show=2)
    assert (result.mismatched, [bad[:3] for bad in result.first]) == (768, [(0, 0, 0), (0, 0, 1)])
    assert "and 766 more" in str(result)


def test_raw_bytes_with_an_offset_a_stride_and_spare_registers(matrices, rng, tmp_path):
    raw = rng.integers(0, 256, 64 + 3 * 2048, np.uint8)
    for slot, lane in np.ndindex(3, 32):
        start = 64 + 2048 * slot + 48 * lane
        raw[start : start + 32] = dump(matrices, MMA)[slot, lane].view(np.uint8)
    raw.tofile(path := tmp_path / "dump.bin")
    options = {"offset": 64, "slot_stride": 2048, "registers": 12}
    for source in (path, str(path), raw, raw.tobytes(), raw[:-512], raw.view(np.uint32)):
        np.testing.assert_array_equal(Capture(source, F32, **options).values, matrices)
    np.testing.assert_array_equal(Capture(raw[:-999], F32, **options, slots=2).values, matrices[:2])


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        ("float32", np.asfortranarray),
        ("float32", lambda array: array.astype(">f4")),
        ("float32", lambda array: array.view(np.int32)),
        ("float32", lambda array: array.reshape(3, 1, 32, 8)),
        ("float32", np.ravel),
        ("float16", lambda array: array.view(np.uint16).astype(">u2")),
        ("float16", lambda array: array.view(np.uint8)),
        ("bfloat16", np.copy),
        ("e4m3", np.copy),
        ("e5m2", lambda array: array.view(np.uint8)),
        ("bfloat16", lambda array: array.view(np.int16)),
    ],
)
def test_npy_files_as_people_save_them(matrices, tmp_path, dtype, change):
    kind = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}.get(dtype, dtype)
    with open(tmp_path / "no_suffix", "wb") as file:
        np.save(file, change(dump(matrices, GFX12, kind)))
    found = Capture(tmp_path / "no_suffix", layout.wmma_gfx12(dtype)).values
    np.testing.assert_array_equal(found, matrices.astype(kind))


def test_registers_may_come_first(matrices):
    words = dump(matrices, GFX12, np.float16).view(np.uint32).swapaxes(1, 2)
    for source in (words, words.tobytes(), words.copy().view(np.float16)):
        np.testing.assert_array_equal(Capture(source, F16, order="register").values, matrices.astype("f2"))


def test_a_warpgroup_and_nibbles(rng):
    matrix = rng.standard_normal((64, 16), np.float32)
    held = dump(matrix.reshape(4, 16, 16), MMA).reshape(128, 8)
    np.testing.assert_array_equal(Capture(held, layout.wgmma()).values[0], matrix)
    words = np.zeros((32, 4), np.uint32)
    words[14, 3] = 0xF << 20
    values = Capture(words, layout.mma("a", "e2m1")).values[0].astype(np.float32)
    assert np.argwhere(values).tolist() == [[11, 53]] and values[11, 53] == -6


@pytest.mark.parametrize(
    ("fine", "dtype", "bits", "options", "same"),
    [
        (1 + 2**-11, "float16", 0x3C00, {}, True),  # ties go to even
        (1 + 3 * 2**-11, "float16", 0x3C02, {}, True),
        (1 + 3 * 2**-11, "float16", 0x3C01, {}, False),
        (1 + 3 * 2**-11, "float16", 0x3C01, {"rounding": "zero"}, True),
        (-1 - 3 * 2**-11, "float16", 0xBC01, {"rounding": "zero"}, True),
        (1, "float16", 0x3C02, {"ulps": 1}, False),
        (1, "float16", 0x3C02, {"ulps": 2}, True),
        (1e6, "float16", 0x7C00, {}, True),
        (1e6, "float16", 0x7BFF, {"rounding": "zero"}, True),
        (65504, "float16", 0x7C00, {"ulps": 5}, False),
        (np.inf, "float16", 0x7C00, {"rounding": "zero"}, True),
        (np.nan, "float16", 0xFFFF, {}, True),
        (np.nan, "float16", 0x7C00, {"ulps": 1 << 20}, False),
        (0.0, "float16", 0x8000, {}, False),
        (0.0, "float16", 0x8000, {"ulps": 1}, True),
        (1 + 2**-8 + 2**-20, "bfloat16", 0x3F81, {}, True),
        (1e6, "e4m3", 0x7E, {}, True),
        (-np.inf, "e5m2", 0xFB, {}, True),
        (-2.5, "e2m1", 0xCC, {}, True),
        (5.9, "e2m1", 0x66, {"rounding": "zero"}, True),
        (1 + 2**-23, "float32", 0x3F80_0000, {}, False),
    ],
)
def test_rounding(fine, dtype, bits, options, same):
    coarse = layout.wmma_gfx12(dtype)
    item = np.dtype({"float32": "u4", "float16": "u2", "bfloat16": "u2"}.get(dtype, "u1"))
    b = Capture(np.full((32, 4 * coarse.registers // item.itemsize), bits, item), coarse)
    a = Capture(np.full((32, 8), fine, np.float32), F32)
    for result in (compare(a, b, **options), compare(b, a, **options)):
        assert (result.mismatched, result.dtype) == (0 if same else 256, dtype)


def test_truncation_is_recognised(matrices):
    truncated = (dump(matrices, GFX12).view(np.uint32) >> 16).astype(np.uint16)
    result = compare(Capture(dump(matrices, MMA), F32), Capture(truncated, layout.wmma_gfx12("bfloat16")))
    assert not result and result.hint == "They match with rounding 'zero'."


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (b"", {}, "it has 0 bytes, but 1 x 1024"),
        (bytes(1000), {}, "it has 1000 bytes, .* end at 1024"),
        (bytes(1030), {}, "leave 6 over .* pass slots=1"),
        (bytes(2048), {"slots": 3}, "end at 3072"),
        (bytes(1024), {"offset": 2048}, "end at 3072"),
        (bytes(1026), {"offset": 2}, "offset=2 .* multiple of 4"),
        (bytes(1024), {"offset": -4}, "offset=-4"),
        (bytes(1024), {"slot_stride": 32}, "less than a slot's 1024 bytes .* pass registers"),
        (bytes(1024), {"registers": 4}, "registers=4 .* from 8 up"),
        (bytes(1024), {"order": "warp"}, "order='warp' is unknown"),
        (np.zeros((32, 8)), {}, "holds float64, but the layout holds float32"),
        (np.zeros((32, 16), np.float16), {}, "holds float16"),
        (np.zeros((32, 16), ml_dtypes.bfloat16), {}, "holds bfloat16"),
        (np.zeros((32, 8), np.int64), {}, "holds int64"),
        (np.zeros((8, 32), np.float32), {}, "pass order='register'"),
        (np.zeros((32, 16), np.float32), {}, "pass registers=16"),
        (np.zeros((16, 16), np.float32), {}, r"\[\.\.\., 32, 8\] of float32; .* not the matrix"),
        (np.zeros((0, 32, 8), np.float32), {}, r"shape \(0, 32, 8\)"),
        (np.zeros((32, 8), np.float32), {"offset": 4}, "are for raw bytes"),
        ([1, 2], {}, "source is a list"),
    ],
)
def test_bad_dumps(source, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Capture(source, F32, **options)


def test_bad_files(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    np.savez(tmp_path / "both.npz", np.zeros((32, 8), np.float32))
    np.zeros((32, 8), np.float32).tofile(tmp_path / "raw.npy")
    np.save(tmp_path / "cut.npy", np.zeros((32, 8), np.float32))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-4])
    for name, message in {
        "objects.npy": "holds Python objects",
        "both.npz": ".npz files are not read",
        "raw.npy": "no .npy header",
        "cut.npy": "cannot be read",
    }.items():
        with pytest.raises(ValueError, match=f"{name}: .*{message}"):
            Capture(tmp_path / name, F32)


def test_captures_that_do_not_go_together():
    one, two, narrow = Capture(bytes(1024), F32), Capture(bytes(1024), F16), Capture(bytes(512), layout.mma())
    with pytest.raises(ValueError, match="1 and 2 slots"):
        compare(one, two)
    with pytest.raises(ValueError, match=r"\(16, 16\) and \(16, 8\).* the same shape"):
        compare(one, narrow)
    with pytest.raises(ValueError, match="transpose one"):
        compare(narrow, Capture(bytes(512), layout.mma().T))
    with pytest.raises(TypeError, match="pass Capture"):
        compare(one, np.zeros(3))
    with pytest.raises(TypeError, match="not a matrix in registers"):
        Capture(bytes(1024), layout.nibbles())

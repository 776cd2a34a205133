import importlib
import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from nvfp4 import QuantizedTensor, reference
from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.host.layouts.slabs import FRAGMENTS, WARP_SLABS
from nvfp4.reference import formats
from nvfp4.reference.encoders import ENCODERS, Encoder
from tests.support import E2M1, assert_bits

FORMATS = {
    "e2m1": (reference.encode_e2m1, reference.decode_e2m1, ml_dtypes.float4_e2m1fn, 8),
    "e4m3": (reference.encode_e4m3, reference.decode_e4m3, ml_dtypes.float8_e4m3fn, 127),
}


def test_spot_values():
    assert_bits(reference.decode_e2m1(np.arange(16)), np.float32(E2M1))
    assert reference.decode_e4m3([0, 0x01, 0x08, 0x38, 0x7E, 0xB8]).tolist() == [0, 2**-9, 2**-6, 1, 448, -1]
    assert reference.decode_e8m0([0, 127, 254]).tolist() == [2.0**-127, 1, 2.0**127]


@pytest.mark.parametrize(
    ("decode", "dtype", "count"),
    [
        (reference.decode_e2m1, ml_dtypes.float4_e2m1fn, 16),
        (reference.decode_e4m3, ml_dtypes.float8_e4m3fn, 256),
        (reference.decode_e8m0, ml_dtypes.float8_e8m0fnu, 256),
    ],
)
def test_every_code_decodes_as_in_ml_dtypes(decode, dtype, count):
    codes = np.arange(count, dtype=np.uint8)
    ours, theirs = decode(codes), codes.view(dtype).astype(np.float32)
    assert np.array_equal(np.isnan(ours), np.isnan(theirs))
    assert_bits(ours[~np.isnan(ours)], theirs[~np.isnan(ours)])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sign", [1, -1])
def test_every_code_point_tie_and_neighbour(name, dtype, sign):
    encode, decode, _, count = FORMATS[name]
    codes = np.arange(count)
    values = decode(codes).astype(dtype)
    ties, lower = (values[:-1] + values[1:]) / 2, codes[:-1]
    sign_bit = 0 if sign == 1 else 8 if name == "e2m1" else 128
    for x, expected in [
        (values, codes),
        (ties, lower + lower % 2),
        (np.nextafter(ties, 0), lower),
        (np.nextafter(ties, np.inf), lower + 1),
    ]:
        assert x.dtype == dtype
        assert_bits(encode(sign * x), (expected + sign_bit).astype(np.uint8))


@pytest.mark.parametrize("name", FORMATS)
def test_encoding_agrees_with_ml_dtypes(name, rng):
    encode, decode, dtype, count = FORMATS[name]
    tops = np.arange(1 << 16, dtype=np.uint32) << 16
    x = np.concatenate([tops, tops | 1, tops | 0xFFFF, rng.integers(0, 2**32, 10**5, np.uint32)]).view(
        np.float32
    )
    x = x[~np.isnan(x)]
    largest = decode(count - 1)  # ml_dtypes does not saturate
    assert_bits(encode(x), np.clip(x, -largest, largest).astype(dtype).view(np.uint8))


def test_special_values():
    x = np.float32([np.nan, -np.nan, np.inf, -np.inf, -0.0, -1e-30])
    assert reference.encode_e2m1(x).tolist() == [7, 7, 7, 15, 8, 8]
    assert reference.encode_e4m3(x).tolist() == [0x7F, 0x7F, 0x7E, 0xFE, 0x80, 0x80]
    assert reference.encode_e8m0(x[:5]).tolist() == [0xFF, 0xFF, 0xFE, 0xFE, 0]


def test_e8m0_on_every_code_point_and_tie():
    codes = np.arange(254, dtype=np.uint8)
    powers = np.ldexp(1.0, codes.astype(int) - 127)
    for rounding, above, at_tie in [("floor", 0, 0), ("nearest", 0, 1), ("ceil", 1, 1)]:
        assert_bits(reference.encode_e8m0(powers, rounding), codes)
        assert_bits(reference.encode_e8m0(np.nextafter(powers, np.inf), rounding), codes + above)
        assert_bits(reference.encode_e8m0(np.nextafter(1.5 * powers, 0), rounding), codes + above)
        assert_bits(reference.encode_e8m0(1.5 * powers, rounding), codes + at_tie)
    assert reference.encode_e8m0(2.0**127) == 254


def test_e8m0_agrees_with_ml_dtypes():
    tops = np.arange(0x0080, 0x7F01, dtype=np.uint32) << 16
    x = np.concatenate([tops, tops[1:] - 1]).view(np.float32)
    assert_bits(reference.encode_e8m0(x), x.astype(ml_dtypes.float8_e8m0fnu).view(np.uint8))


def test_nibble_order():
    assert reference.pack_nibbles([[2, 7, 15, 0]]).tolist() == [[0x72, 0x0F]]
    assert reference.unpack_nibbles([[0x72, 0x0F]]).tolist() == [[2, 7, 15, 0]]
    assert reference.unpack_nibbles(0x72).tolist() == [2, 7]


@pytest.mark.parametrize(
    ("function", "argument", "error"),
    [
        (reference.decode_e2m1, [16], ValueError),
        (reference.decode_e4m3, [-1], ValueError),
        (reference.decode_e8m0, [1.0], TypeError),
        (reference.pack_nibbles, [1, 2, 3], ValueError),
    ],
)
def test_bad_codes(function, argument, error):
    with pytest.raises(error, match="codes"):
        function(argument)


def test_b200_conversions(golden):
    recorded = json.loads((golden / "hardware/b200_cvt_e2m1.json").read_text())
    narrowing, widening = (
        np.uint32([[int(v, 16) for v in row] for row in rows]) for rows in recorded.values()
    )
    codes = reference.encode_e2m1(narrowing[:, [1, 0]].copy().view(np.float32))
    assert_bits(reference.pack_nibbles(codes)[:, 0], narrowing[:, 2].astype(np.uint8))
    halves = reference.decode_e2m1(reference.unpack_nibbles(widening[:, :1])).astype(np.float16)
    assert_bits(halves.view(np.uint32)[:, 0], widening[:, 1])


def test_the_records_agree_with_each_other_and_with_the_encoders():
    assert {encoder.format for encoder in ENCODERS.values()} == set(formats.FORMATS)
    for encoder in ENCODERS.values():
        assert formats.FORMATS[encoder.format].has_global_scale == (encoder.global_scale is not None)
    for form in formats.FORMATS.values():
        assert form.for_weights or not form.x_formats
        assert all(formats.FORMATS[x].for_x for x in form.x_formats)


@pytest.mark.parametrize(
    "changes", [{"nibble_order": None}, {"nibble_order": "low"}, {"element": formats.E4M3}, {"block": 0}]
)
def test_a_record_that_contradicts_itself_is_refused(changes):
    with pytest.raises(ValueError, match="nvfp4 needs"):
        replace(formats.FORMATS["nvfp4"], **changes)


INT4 = formats.NumberType("int4", 4, "int8", np.arange(-8, 8, dtype=np.float32))
UINT8 = formats.NumberType("uint8", 8, "int8", np.arange(256, dtype=np.float32))


@pytest.fixture
def make_up(monkeypatch):
    """Adds a format that differs from MXFP4 in the given fields, with no functions of its own."""

    def add(**changes):
        form = replace(formats.FORMATS["mxfp4"], name="made_up", **changes)
        monkeypatch.setitem(formats.FORMATS, "made_up", form)
        return form

    return add


def build(spec):
    """Runs a kernel's builder, which chooses its device functions and compiles nothing."""
    pytest.importorskip("numba.cuda")
    module, function = spec.builder.split(":")
    return getattr(importlib.import_module(module), function)(spec, "sm_120a")


@pytest.mark.parametrize(
    ("changes", "pair"),
    [
        ({"element": INT4, "scale": UINT8}, [-6 * 3, -1 * 3]),
        ({"scale": UINT8, "nibble_order": "high_first", "block": 16}, [6 * 3, 1 * 3]),
        ({"element": UINT8, "scale": UINT8, "nibble_order": None}, [0x72 * 3, 0x72 * 3]),
    ],
)
def test_the_oracle_decodes_a_new_format_from_its_record_alone(make_up, changes, pair):
    codes, scales = make_up(**changes).shapes((1, 64))
    q = QuantizedTensor(np.full(codes, 0x72, np.uint8), np.full(scales, 3, np.uint8), format="made_up")
    assert reference.dequantize(q).tolist() == [pair * 32]
    assert reference.matmul(np.eye(64, dtype=np.float32), q).T.tolist() == [pair * 32]


@pytest.mark.parametrize(
    "changes",
    [
        {"element": INT4},
        {"scale": UINT8},
        {"scale": formats.E4M3},
        {"block": 16},
        {"nibble_order": "high_first"},
    ],
)
def test_a_new_format_is_not_multiplied_as_another(make_up, changes):
    pytest.importorskip("numba.cuda")
    from nvfp4.cuda_kernels.mainloop.decode import make_decode_steps

    make_up(**changes)
    with pytest.raises(NotImplementedError, match="no decoder of packed weights"):
        make_decode_steps(FRAGMENTS.holding("made_up"), "bfloat16", 1, 1)
    with pytest.raises(NotImplementedError, match="no arrangement of x"):
        build(specs.Arrange(WARP_SLABS, format="made_up"))


@pytest.mark.parametrize(
    "changes", [{"element": INT4}, {"scale": UINT8}, {"nibble_order": "high_first"}, {"straddles_rows": True}]
)
def test_a_new_format_is_not_dequantized_as_another(make_up, changes):
    make_up(**changes)
    with pytest.raises(NotImplementedError, match=r"no device decoder|needs a kernel"):
        build(specs.Dequantize("float32", format="made_up"))


@pytest.mark.parametrize("layout", [FRAGMENTS, WARP_SLABS])
def test_a_new_element_type_is_not_packed_as_another(make_up, layout):
    make_up(element=INT4)
    with pytest.raises(NotImplementedError, match=r"no packer|a slab holds"):
        build(specs.Repack("pack", layout.holding("made_up")))


def test_a_new_format_is_not_quantized_as_another(make_up, monkeypatch):
    make_up()
    with pytest.raises(NotImplementedError, match="no encoder for 'made_up'"):
        reference.quantize(np.ones(32, np.float32), "made_up")
    monkeypatch.setitem(ENCODERS, "made_up", Encoder("made_up", ENCODERS["floor"].encode))
    assert reference.dequantize(reference.quantize(np.ones(32, np.float32), "made_up")).tolist() == [1] * 32
    with pytest.raises(NotImplementedError, match="no device encoder for 'made_up'"):
        build(specs.Quantize("float32", "made_up"))

from dataclasses import replace

import numpy as np
import pytest

import nvfp4
from nvfp4.testing import assert_bit_exact
from tests.support import DTYPES, random_tensor


def failure(actual, expected):
    with pytest.raises(AssertionError) as caught:
        assert_bit_exact(actual, expected)
    return str(caught.value)


@pytest.mark.parametrize("dtype", [*DTYPES, "int32"])
def test_one_bit_in_an_array_of_any_library(library, dtype):
    expected = np.arange(1, 13).reshape(3, 4).astype(dtype)
    assert_bit_exact(library(expected).T, expected.T)
    actual = expected.copy()
    actual.view(f"u{actual.itemsize}")[2, 1] ^= 1
    message = failure(library(actual), expected)
    assert message.startswith("1 of 12 values differ") and "[2, 1] is" in message
    assert ("by at most 1 ulp" in message) == (dtype != "int32")


def test_the_message():
    assert failure(np.float32([1, 2]), np.float32([1, -2])) == (
        "1 of 2 values differ\n  [1] is 2.0 (0x40000000), not -2.0 (0xc0000000)"
    )
    assert failure(np.zeros(100), np.ones(100)).count("\n") == 5


def test_zeros_and_nans():
    nans = np.uint32([0x7FC00000, 0x7FFFFFFF]).view(np.float32)
    assert_bit_exact(nans, nans.copy())
    for pair in (nans, np.float32([0, -0.0])):
        assert "only in the sign of zero or the bits of NaN" in failure(*pair)


def test_nothing_is_broadcast_or_converted():
    zeros = np.zeros((2, 2), np.float16)
    assert failure(zeros, zeros[0]) == "the values are float16 (2, 2), not float16 (2,)"
    assert "not bfloat16" in failure(zeros, zeros.astype("bfloat16"))
    with pytest.raises(TypeError, match="expected is a NoneType"):
        assert_bit_exact(zeros, None)
    with pytest.raises(TypeError, match="actual has dtype object"):
        assert_bit_exact([None], zeros)


def test_torch_s_float8():
    torch, values = pytest.importorskip("torch"), np.float32([1, 448, -0.5])
    actual = torch.from_numpy(values).to(torch.float8_e4m3fn)
    assert_bit_exact(actual, values.astype("float8_e4m3fn"))
    assert "[2] is -0.5 (0xb0), not 0.5 (0x30)" in failure(actual, np.abs(values).astype("float8_e4m3fn"))


@pytest.mark.parametrize(
    ("format", "column"), [("nvfp4", 7), ("mxfp4", 7), ("fp4", 7), ("nf4", 6), ("fp8", 3)]
)
def test_a_code_is_named_by_its_value_s_position(rng, library, format, column):
    q = random_tensor(rng, 3, 64, format=format)
    assert_bit_exact(library(q), q)
    codes = q.codes.copy()
    codes[1, 3] ^= 0x10
    assert failure(library(replace(q, codes=codes)), q).startswith(f"1 of 192 codes differ\n  [1, {column}]")


def test_every_part_of_a_tensor_counts(rng):
    q = random_tensor(rng, 3, 64)
    for words, change in {
        "12 of 12 block scales differ": {"scales": q.scales ^ 1},
        "global scales differ, by at most 1 ulp": {"global_scale": np.nextafter(q.global_scale, 1)},
        "global_kind is 'divide'": {"global_kind": "divide"},
        "format is 'fp4'": {"format": "fp4", "scales": None},
        "expert_offsets is [3], not None": {"expert_offsets": [3]},
    }.items():
        assert words in failure(replace(q, **change), q)
    assert "not a QuantizedTensor" in failure(nvfp4.dequantize(q), q)

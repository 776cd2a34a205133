"""Pins the packed layout to positions worked out by hand from the PTX ISA's A fragment."""

import numpy as np
import pytest

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_BYTES, CODE_BITS, pack_panels
from tests.support import exact_tensor


def nonzero_words(packed):
    words = packed.view(np.uint32)
    return {tuple(map(int, at)): int(words[tuple(at)]) for at in np.argwhere(words)}


def test_each_bit_of_a_word_has_one_owner():
    assert sorted((bit + odd) % 32 for bits in CODE_BITS for bit in bits for odd in (0, 16)) == list(
        range(32)
    )


@pytest.mark.parametrize(
    ("row", "k", "place", "word"),
    [
        (0, 0, (0, 0, 0), 0x0000_81C0),
        (0, 1, (0, 0, 0), 0x81C0_0000),
        (0, 2, (0, 0, 4), 0x0000_81C0),  # lane 1
        (0, 8, (0, 0, 0), 0x0000_0207),  # register 2
        (0, 16, (0, 0, 1), 0x0000_81C0),  # the next step
        (16, 0, (0, 0, 128), 0x0000_81C0),  # the other strip
        (2, 0, (0, 0, 16), 0x0000_81C0),  # lane 4
        (1, 0, (0, 0, 0), 0x0000_1038),  # register 1
        (33, 73, (1, 1, 0), 0x0000_6C00),  # register 3, odd k
    ],
)
def test_where_a_code_goes(row, k, place, word):
    values = np.zeros((50, 80))
    values[row, k] = -6
    assert nonzero_words(pack_panels(exact_tensor(values, scale=0))) == {place: word}


def test_up_takes_the_second_half_of_a_strip():
    gate, up = np.zeros((2, 20, 16))
    gate[19, 0], up[19, 0] = 0.5, 0.5
    packed = pack_panels(exact_tensor(gate, scale=0), exact_tensor(up, scale=0))
    assert packed.shape == (2, 1, CHUNK_BYTES)
    assert nonzero_words(packed) == {(1, 0, 128 + 16): 0x48}


@pytest.mark.parametrize(("scale", "byte"), [(0x01, 0x68), (0x38, 0xB0), (0x7E, 0xF6), (0x7F, 0xFF)])
def test_where_a_scale_goes(scale, byte):
    q = exact_tensor(np.zeros((32, 64)), scale=0)
    q.scales[19, 2] = scale  # half 1, g 1, strip 1; the first step of the second word
    assert nonzero_words(pack_panels(q)) == {(0, 0, 256 + 4 + 2 + 1): byte << 20}

import numpy as np
import pytest

from nvfp4 import layout
from nvfp4.reference.emulator import fragments


@pytest.mark.parametrize(
    ("source", "target", "kind"),
    [
        (layout.mma("d", shape=(32, 32)), layout.mma("a", "bfloat16", (32, 32)), "direct"),  # as in attention
        (layout.wgmma("d", shape=(64, 64)), layout.wgmma("a", "float16", (64, 64)), "direct"),
        (layout.tmem_load("16x256b", 2), layout.mma("a"), "direct"),
        (layout.ldmatrix(4), layout.mma("d", shape=(32, 8)), "direct"),
        (layout.mma("d", shape=(16, 16)), layout.mma("b", shape=(16, 16)), "registers"),
        (layout.mma("d", shape=(16, 16)).T, layout.mma("b", shape=(16, 16)), "lanes"),
        (layout.mma("d"), layout.mma("a", "float32"), "lanes"),
        (layout.wmma_gfx12(), layout.wmma_gfx12("float16").T, "lanes"),
        (layout.wgmma("d", shape=(64, 64)).T, layout.wgmma("a", shape=(64, 64)), "warps"),
    ],
)
def test_verdicts(source, target, kind):
    found = layout.moves(source, target)
    assert (found.kind, found.direct, not found.steps) == (kind, kind == "direct", kind == "direct")
    assert sum(found.counts.values()) == np.prod(source.shape)
    assert len(found.steps) == np.prod(source.shape) - found.counts["direct"]


def test_the_steps_turn_an_accumulator_into_an_fp8_operand():
    matrix = np.arange(16 * 32).reshape(16, 32)
    accumulator = matrix[fragments.d_coordinates(32)]
    found = layout.moves(layout.mma("d", shape=(16, 32)), layout.mma("a", "e4m3"))
    operand = accumulator.reshape(32, 4, 4).copy()  # packed in order
    for step in found.steps:
        operand[step.target] = accumulator[step.source.lane, step.source.register]
        assert operand[step.target] == matrix[step.row, step.column]
        assert step.kind == ("registers" if step.source.lane == step.target.lane else "lanes")
    np.testing.assert_array_equal(operand, matrix[fragments.a_coordinates()])
    assert "(0, 2): lane 1 register 0 -> lane 0 register 0[23:16]" in str(found)
    assert "1\u21920" in str(found.draw())

    assert found.k_order[:8] == (0, 1, 8, 9, 2, 3, 10, 11) and sorted(found.k_order) == list(range(32))
    reordered = matrix[:, found.k_order][fragments.a_coordinates()].reshape(32, 16)
    np.testing.assert_array_equal(np.sort(reordered), np.sort(accumulator))


def test_no_order_of_k_mends_a_transposition():
    assert layout.moves(layout.mma("d", shape=(16, 16)).T, layout.mma("a")).k_order is None


def test_bad_input():
    with pytest.raises(ValueError, match="give both shape=16x64"):
        layout.moves(layout.mma("d"), layout.mma("a", "e2m1"))
    with pytest.raises(TypeError, match=r"source=.* is not a matrix in registers"):
        layout.moves(layout.tmem_accumulator(), layout.mma("a"))

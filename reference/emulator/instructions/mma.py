"""`mma.sync`: one warp's 16 x 8 product, on 16-bit types or on block-scaled FP4."""

from typing import Any

import numpy as np

from nvfp4.reference.adders import ADDER_16BIT, ADDER_16BIT_AMPERE
from nvfp4.reference.emulator import fragments
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.targets import SCALED_MMA_SYNC, since
from nvfp4.reference.emulator.tensor_cores import multiply_halves, multiply_scaled

_KIND = (
    "kind::mxf4nvf4.block_scale.scale_vec::<count=4>X",
    "kind::mxf4(nvf4)?.block_scale.scale_vec::<count=2>X",
)
_SCALE_FORMATS = {"4": "ue4m3", "2": "ue8m0"}


def _gathering_order(coordinates: fragments.Coordinates, shape: tuple[int, int]) -> np.ndarray:
    """For each element of a matrix, its flat index in the registers' [register, lane, ...]."""
    by_register = tuple(axis.swapaxes(0, 1) for axis in coordinates)
    order = np.empty(shape, np.intp)
    order[by_register] = np.arange(order.size).reshape(by_register[0].shape)
    return order


_A = _gathering_order(fragments.a_coordinates(), (16, 32))
_B = _gathering_order(fragments.b_coordinates(), (8, 32))
_C = _gathering_order(fragments.d_coordinates(8), (16, 8))
_D = np.ravel_multi_index(fragments.d_coordinates(8), (16, 8)).T.copy()


def _operands(warp: Warp, d: list[Any], a: list[Any], b: list[Any], c: list[Any]) -> list[np.ndarray]:
    warp.require_all_lanes()
    if [len(d), len(a), len(b), len(c)] != [4, 4, 2, 4]:
        raise EmulationError("d, a, b and c need 4, 4, 2 and 4 registers")
    words = np.array([warp.bits(operand, 32) for operand in a + b + c])
    sums = words[6:].take(_C)[..., None].view(np.uint8)
    return [words[:4].view(np.uint8).take(_A), words[4:6].view(np.uint8).take(_B), sums]


def _set(warp: Warp, d: list[Any], sums: np.ndarray) -> None:
    for register, values in zip(d, sums.view(np.uint32).take(_D), strict=True):
        warp.set(register, values)


@instruction(
    "mma.sync.aligned.m16n8k16.row.col.f32.<kind=b?f16>.(?P=kind).f32",
    convergent=True,
    flow=Flow.WORDS,
    needs=since(80),
)
def multiply(warp: Warp, d: list[Any], a: list[Any], b: list[Any], c: list[Any], kind: str) -> None:
    adder = ADDER_16BIT if warp.launch.target.number >= 90 else ADDER_16BIT_AMPERE
    _set(warp, d, multiply_halves(*_operands(warp, d, a, b, c), kind=kind, adder=adder))


def _scales(warp: Warp, word: Any, selectors: list[Any], side: str, count: int) -> np.ndarray:
    byte, thread = (warp.uniform(selector, "u16") for selector in selectors)
    if byte not in range(0, 4, count) or thread >= (2 if side == "A" else 4):
        raise EmulationError(f"illegal scale selectors {{{byte}, {thread}}} for {side}")
    lanes = fragments.a_scale_lanes(thread) if side == "A" else fragments.b_scale_lanes(thread)
    words = warp.bits(word[0] if isinstance(word, list) else word, 32)
    return words[lanes, None].view(np.uint8)[:, byte : byte + count]


def multiply_blocks(
    warp: Warp,
    d: list[Any],
    a: list[Any],
    b: list[Any],
    c: list[Any],
    a_word: Any,
    a_selectors: list[Any],
    b_word: Any,
    b_selectors: list[Any],
    count: str,
) -> None:
    operands = _operands(warp, d, a, b, c)
    operands.append(_scales(warp, a_word, a_selectors, "A", int(count)))
    operands.append(_scales(warp, b_word, b_selectors, "B", int(count)))
    _set(warp, d, multiply_scaled(*operands, scale_format=_SCALE_FORMATS[count]))


for _kind, _format in zip(_KIND, _SCALE_FORMATS.values(), strict=True):
    for _middle in (f"m16n8k64.row.col.{_kind}", f"{_kind}.m16n8k64.row.col"):  # ptxas takes either order
        instruction(
            f"mma.sync.aligned.{_middle}.f32.e2m1.e2m1.f32.{_format}",
            convergent=True,
            flow=Flow.WORDS,
            needs=SCALED_MMA_SYNC,
        )(multiply_blocks)

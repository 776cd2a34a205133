"""`mma.sync`: one warp's 16 x 8 product, on 16-bit types, on block-scaled FP4, or on FP8 and FP4 in bytes."""

from typing import Any

import numpy as np

from nvfp4.reference.adders import ADDER_16BIT, ADDER_16BIT_AMPERE
from nvfp4.reference.emulator import fragments
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import Flow, Handler, instruction
from nvfp4.reference.emulator.program import as_vector
from nvfp4.reference.emulator.registers import Lanes
from nvfp4.reference.emulator.targets import SCALED_MMA_SYNC, since
from nvfp4.reference.emulator.tensor_cores import multiply_bytes, multiply_halves, multiply_scaled

_NIBBLES, _BYTES = "f32.e2m1.e2m1.f32", "f32.<a_type=e2m1|e4m3>.<b_type=e2m1|e4m3>.f32"
_SCALE_COUNTS = {"ue4m3": 4, "ue8m0": 2}
_E2M1_PADDING = 0b1100_0011


def _gathering_order(coordinates: fragments.Coordinates, shape: tuple[int, int]) -> np.ndarray:
    """Returns the flat index of each matrix element in an array of [register, lane, ...]."""
    by_register = tuple(axis.swapaxes(0, 1) for axis in coordinates)
    order = np.empty(shape, np.intp)
    order[by_register] = np.arange(order.size).reshape(by_register[0].shape)
    return order


_A = _gathering_order(fragments.a_coordinates(), (16, 32))
_B = _gathering_order(fragments.b_coordinates(), (8, 32))
_C = _gathering_order(fragments.d_coordinates(8), (16, 8))
_D = np.ravel_multi_index(fragments.d_coordinates(8), (16, 8)).T.copy()


def _by_warp(lanes: Lanes, registers: list[Any]) -> np.ndarray:
    """Returns the words of some registers as [warp, register and lane]."""
    return np.concatenate([lanes.bits(register, 32).reshape(-1, 32) for register in registers], 1)


def _operands(lanes: Lanes, d: list[Any], a: list[Any], b: list[Any], c: list[Any]) -> list[np.ndarray]:
    """Returns the bytes of A, B and C, each with a first axis of warps."""
    lanes.require_all_lanes()
    if [len(d), len(a), len(b), len(c)] != [4, 4, 2, 4]:
        raise EmulationError("d, a, b and c need 4, 4, 2 and 4 registers")
    left, right = (_by_warp(lanes, side).view(np.uint8) for side in (a, b))
    return [left.take(_A, 1), right.take(_B, 1), _by_warp(lanes, c).take(_C, 1)[..., None].view(np.uint8)]


def _set(lanes: Lanes, d: list[Any], acc: np.ndarray) -> None:
    words = acc.reshape(len(acc), -1).view(np.uint32)
    for register, order in zip(d, _D, strict=True):
        lanes.set(register, words.take(order, 1).ravel())


@instruction(
    "mma.sync.aligned.m16n8k16.row.col.f32.<kind=b?f16>.(?P=kind).f32",
    convergent=True,
    flow=Flow.WORDS,
    needs=since(80),
)
def multiply(lanes: Lanes, d: list[Any], a: list[Any], b: list[Any], c: list[Any], kind: str) -> None:
    adder = ADDER_16BIT if lanes.target.number >= 90 else ADDER_16BIT_AMPERE
    _set(lanes, d, multiply_halves(*_operands(lanes, d, a, b, c), kind=kind, adder=adder))


def _scales(lanes: Lanes, word: Any, selectors: list[Any], side: str, count: int) -> np.ndarray:
    byte, thread = (lanes.uniform(selector, "u16") for selector in selectors)
    if byte not in range(0, 4, count) or thread >= (2 if side == "A" else 4):
        raise EmulationError(f"illegal scale selectors {{{byte}, {thread}}} for {side}")
    suppliers = fragments.a_scale_lanes(thread) if side == "A" else fragments.b_scale_lanes(thread)
    words = _by_warp(lanes, as_vector(word)).take(suppliers, 1)
    return words[..., None].view(np.uint8)[..., byte : byte + count]


def multiply_blocks(
    lanes: Lanes,
    d: list[Any],
    a: list[Any],
    b: list[Any],
    c: list[Any],
    a_word: Any,
    a_selectors: list[Any],
    b_word: Any,
    b_selectors: list[Any],
    scale_format: str,
) -> None:
    operands = _operands(lanes, d, a, b, c)
    count = _SCALE_COUNTS[scale_format]
    operands.append(_scales(lanes, a_word, a_selectors, "A", count))
    operands.append(_scales(lanes, b_word, b_selectors, "B", count))
    _set(lanes, d, multiply_scaled(*operands, scale_format=scale_format))


def _codes(containers: np.ndarray, kind: str, side: str) -> np.ndarray:
    """Returns the codes in byte containers.

    Set padding bits are an error, because hardware can take the low ones for more of the mantissa.
    """
    if kind == "e4m3":
        return containers
    if np.count_nonzero(padding := containers & _E2M1_PADDING):
        _, row, k = np.argwhere(padding)[0]
        raise EmulationError(
            f"the e2m1 container of {side} at row {row}, k = {k} has padding bits that are set"
            " or uninitialised; the code belongs in bits 5:2"
        )
    return containers >> 2


def multiply_containers(
    lanes: Lanes,
    d: list[Any],
    a: list[Any],
    b: list[Any],
    c: list[Any],
    *scaling: Any,
    a_type: str,
    b_type: str,
    scaled: str,
) -> None:
    """Multiplies codes in byte containers. `scaling` is empty, or A's scale word and selectors, then B's."""
    if len(scaling) != (expected := 4 * bool(scaled)):
        raise EmulationError(f"this instruction takes {expected} operands after c, not {len(scaling)}")
    left, right, acc = _operands(lanes, d, a, b, c)
    scales = [_scales(lanes, scaling[i], scaling[i + 1], "AB"[i // 2], 1) for i in range(0, expected, 2)]
    left, right = _codes(left, a_type, "A"), _codes(right, b_type, "B")
    _set(lanes, d, multiply_bytes(left, right, acc, *scales, types=(a_type, b_type)))


@instruction(
    "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32",
    convergent=True,
    flow=Flow.WORDS,
    modelled=since(120),
)
def multiply_fp8(lanes: Lanes, *operands: Any) -> None:
    """On sm_120 this assembles to the same instruction as the kind f8f6f4. Other cards sum in other ways."""
    multiply_containers(lanes, *operands, a_type="e4m3", b_type="e4m3", scaled="")


def _register(handler: Handler, k: int, kind: str, types: str) -> None:
    pattern = f"mma.sync.aligned.m16n8k{k}.row.col.kind::{kind}.{types}"
    instruction(pattern, convergent=True, flow=Flow.WORDS, needs=SCALED_MMA_SYNC)(handler)


_register(multiply_blocks, 64, "mxf4nvf4.block_scale.scale_vec::4X", f"{_NIBBLES}.<scale_format=ue4m3>")
_register(multiply_blocks, 64, "mxf4nvf4.block_scale.scale_vec::2X", f"{_NIBBLES}.<scale_format=ue8m0>")
_register(multiply_blocks, 64, "mxf4.block_scale(.scale_vec::2X)?", f"{_NIBBLES}.<scale_format=ue8m0>")
_register(multiply_containers, 32, "f8f6f4<scaled=>", _BYTES)
_register(multiply_containers, 32, "mxf8f6f4.<scaled=block_scale>(.scale_vec::1X)?", f"{_BYTES}.ue8m0")

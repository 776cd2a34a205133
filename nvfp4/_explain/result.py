"""The result that is being explained, and whether its values lie in their intervals."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nvfp4._explain.bound import Interval, interval_of
from nvfp4._explain.layer import Layer, on_host
from nvfp4.reference.arrays import float_dtype
from nvfp4.reference.formats import BLOCK, E2M1_VALUES, E4M3_VALUES, encode_e2m1, encode_e4m3
from nvfp4.reference.parallel import slices
from nvfp4.reference.quantization import dequantize
from nvfp4.reference.tensor import QuantizedTensor, has_expert_globals, has_group_globals, multiplier

_TILE_ROWS = 512
_TILE_WEIGHTS = 1 << 18  # so that decoded weights stay in the cache


@dataclass(frozen=True)
class Result:
    values: np.ndarray  # [M, N]; decoded, if it is NVFP4
    scales: np.ndarray | None = None  # of NVFP4: the value of each block scale, [M, N/16]
    multipliers: np.ndarray | None = None  # and each row's global, [M, 1]

    @property
    def unit(self) -> int:
        """How many columns must be judged together."""
        return 1 if self.scales is None else BLOCK

    def outside(self, rows: np.ndarray, cols: np.ndarray, interval: Interval) -> np.ndarray:
        """Marks the values that lie outside their intervals. An unknown interval marks none."""
        got, (low, _, high) = self.values[np.ix_(rows, cols)], interval
        with np.errstate(all="ignore"):
            if self.scales is None:
                largest = float(ml_dtypes.finfo(got.dtype).max)
                got = got.astype(np.float64)
                overflow = ((got == np.inf) & (high > largest)) | ((got == -np.inf) & (low < -largest))
                inside = overflow | ((low <= got) & (got <= high))
            else:
                assert self.multipliers is not None
                scales = self.scales[np.ix_(rows, cols[::BLOCK] // BLOCK)].astype(np.float64)
                inside = _quantizes(got, scales, self.multipliers[rows], interval)
        return ~inside & known(interval)


def known(interval: Interval) -> np.ndarray:
    return ~(np.isnan(interval.low) | np.isnan(interval.high))


def _quantizes(got: np.ndarray, scales: np.ndarray, globals_: np.ndarray, interval: Interval) -> np.ndarray:
    """Says whether the scale suits the block's maximum, and each code is the nearest under that scale."""
    low, _, high = interval.widened(2.0**-20)
    least, most = (
        magnitude.reshape(len(got), -1, BLOCK).max(-1) / globals_
        for magnitude in (np.maximum(np.maximum(low, -high), 0), np.maximum(-low, high))
    )
    # Recipes map the maximum to 6, perhaps in bfloat16, or to 4. They differ on blocks that nearly vanish.
    smallest = E4M3_VALUES[encode_e4m3(least / 6 * (1 - 2.0**-7))]
    floor = np.select([least == 0, smallest == 0], [1, 0.125], 2.0**-6)
    largest = np.maximum(E4M3_VALUES[encode_e4m3(most / 4)], floor)
    suits = ((smallest <= scales) & (scales <= largest)).repeat(BLOCK, 1)

    step = scales.repeat(BLOCK, 1) * globals_
    first, code, last = (E2M1_VALUES[encode_e2m1(value / step)] for value in (low, got, high))
    nearest = (step == 0) | ((first <= code) & (code <= last))
    # A value that is not a number makes its whole block's scale one.
    return (suits & nearest) | np.isnan(most).repeat(BLOCK, 1)


def check_result(got: Any, layer: Layer) -> Result:
    if isinstance(got, tuple):
        raise TypeError(
            "got is a tuple, but must be one result; explain each half of gate_up as a plain product, "
            "as in explain(got[0], x, gate)"
        )
    got = on_host(got, "got")
    if tuple(got.shape) != layer.out_shape:
        raise ValueError(
            f"got has shape {tuple(got.shape)}, but these inputs give {layer.out_shape}; "
            "cut off any padding, and pass the weights as [N, K]"
        )
    m, n = layer.x.shape[0], layer.out_shape[-1]
    if not isinstance(got, QuantizedTensor):
        float_dtype(got, "got")
        return Result(got.reshape(m, n))
    if got.format != "nvfp4":
        raise ValueError(f"got is {got.format}, but a result is floats or NVFP4; pass it before quantizing")
    scale = got.global_scale
    if has_group_globals(got):
        scale = np.append(scale, np.float32(1))[np.searchsorted(got.expert_offsets, np.arange(m), "right")]
    elif has_expert_globals(got):
        scale = scale.repeat(got.shape[1])
    return Result(
        dequantize(got).reshape(m, n),
        E4M3_VALUES[got.scales].reshape(m, n // BLOCK),
        np.broadcast_to(multiplier(scale, got.global_kind), m)[:, None].astype(np.float64),
    )


class Verdict(NamedTuple):
    """The verdict on every value of a result. Each array is [M, N]."""

    wrong: np.ndarray
    judged: np.ndarray
    expected: np.ndarray
    operand_type: str | None


def judge(result: Result, layer: Layer, operand_type: str | None) -> Verdict:
    m, n = shape = result.values.shape
    wrong, judged, expected = np.zeros(shape, bool), np.ones(shape, bool), np.zeros(shape, np.float32)
    wrong[layer.live_rows :] = result.values[layer.live_rows :].astype(np.float32) != 0
    for expert, its_rows in layer.groups(np.arange(m)):
        for rows in (its_rows[some] for some in slices(len(its_rows), _TILE_ROWS)):
            width = -(-max(_TILE_WEIGHTS // layer.k, 2 * len(rows)) // BLOCK) * BLOCK
            for span in slices(n, width):
                cols, tile = np.arange(n)[span], (slice(rows[0], rows[-1] + 1), span)
                interval = interval_of(layer.piece(expert, rows, cols), operand_type)
                wrong[tile], judged[tile] = result.outside(rows, cols, interval), known(interval)
                with np.errstate(over="ignore"):
                    expected[tile] = interval.exact
    return Verdict(wrong, judged, expected, operand_type)

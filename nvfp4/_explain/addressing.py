"""Ways to fetch the wrong block scale.

Each takes the rows [R, 1] and blocks [C] that a kernel wants from a matrix of `shape`, and gives the
row-major index of the scale that it gets. An index outside the matrix is padding, or lies beyond its end.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

Shape = tuple[int, int]
Fetch = Callable[[np.ndarray, np.ndarray, Shape], np.ndarray]

_TILE_BLOCKS = 4
_STEPS = (32, 64, 128, 256, 512)  # An instruction or a pipeline stage takes this much of K.


def _pitch(shape: Shape, padded: bool) -> int:
    return -(-shape[1] // _TILE_BLOCKS) * _TILE_BLOCKS if padded else shape[1]


def _index(row: np.ndarray, block: np.ndarray, shape: Shape) -> np.ndarray:
    return np.where(block < shape[1], row * shape[1] + block, -1)


def _swizzled_as_linear(
    height: int, padded: bool, row: np.ndarray, block: np.ndarray, shape: Shape
) -> np.ndarray:
    tile, byte = np.divmod(row * _pitch(shape, padded) + block, height * _TILE_BLOCKS)
    down, across = np.divmod(tile, _pitch(shape, True) // _TILE_BLOCKS)
    inner = byte // 16 + byte // 4 % 4 * 32 if height == 128 else byte // 4
    return _index(down * height + inner, across * _TILE_BLOCKS + byte % 4, shape)


def _linear_as_swizzled(
    height: int, padded: bool, row: np.ndarray, block: np.ndarray, shape: Shape
) -> np.ndarray:
    tile = row // height * (_pitch(shape, True) // _TILE_BLOCKS) + block // _TILE_BLOCKS
    inner = row % 32 * 4 + row % 128 // 32 if height == 128 else row % height
    offset = (tile * height + inner) * _TILE_BLOCKS + block % _TILE_BLOCKS
    row, block = np.divmod(offset, _pitch(shape, padded))
    return _index(row, block, shape)


def _transposed_as_linear(row: np.ndarray, block: np.ndarray, shape: Shape) -> np.ndarray:
    block, row = np.divmod(row * shape[1] + block, shape[0])
    return _index(row, block, shape)


def _padded_as_linear(row: np.ndarray, block: np.ndarray, shape: Shape) -> np.ndarray:
    row, block = np.divmod(row * shape[1] + block, _pitch(shape, True))
    return _index(row, block, shape)


def wrong_layouts(blocks: int) -> Iterator[tuple[str, Fetch]]:
    """Lists the wrong layouts for rows of this many scales, each with its description."""
    ragged = blocks % _TILE_BLOCKS != 0
    for height in (128, 8):
        for padded in (False, True) if ragged else (False,):
            linear, swizzled = "row-major" + ", with padded rows" * padded, f"the {height}x4 layout"
            yield f"are in {swizzled} but read as {linear}", partial(_swizzled_as_linear, height, padded)
            yield f"are {linear} but read as {swizzled}", partial(_linear_as_swizzled, height, padded)
    yield "are column-major but read as row-major", _transposed_as_linear
    yield "are row-major but read as column-major", lambda row, block, shape: block * shape[0] + row
    if ragged:
        yield "have rows padded to a multiple of 4, but are read as unpadded", _padded_as_linear
        yield (
            "are read as if rows were padded to a multiple of 4",
            lambda row, block, shape: row * _pitch(shape, True) + block,
        )


def _restarting(stage: int, step: int, row: np.ndarray, block: np.ndarray, shape: Shape) -> np.ndarray:
    return _index(row, block // stage * stage + block % step, shape)


def _lagging(step: int, row: np.ndarray, block: np.ndarray, shape: Shape) -> np.ndarray:
    return _index(row, np.where(block < step, block, block - step), shape)


def _first_tile(height: int, row: np.ndarray, block: np.ndarray, shape: Shape) -> np.ndarray:
    return _index(row % height, block, shape)


def stuck_pointers(k: int, size: int) -> Iterator[tuple[str, Fetch]]:
    """Lists the ways in which a pointer can fail to advance over K values in blocks of `size`."""
    steps = [size, *(step for step in _STEPS if size < step < k)]
    for step in steps:
        yield f"of the first {step} values of K serve all of K", partial(_restarting, k, step // size)
    for stage in steps[1:]:
        for step in (step for step in steps if step < stage and step in (size, 64)):
            fetch = partial(_restarting, stage // size, step // size)
            yield f"of the first {step} values in each {stage} of K serve all {stage}", fetch
    for step in steps:
        yield f"lag {step} values of K behind the codes", partial(_lagging, step // size)
    yield "advance along K at half the rate", lambda row, block, shape: _index(row, block // 2, shape)
    yield "of the first row serve every row", partial(_first_tile, 1)
    for height in (8, 16, 32, 64, 128, 256):
        yield f"of the first {height} rows serve every tile", partial(_first_tile, height)

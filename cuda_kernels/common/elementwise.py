"""The indexing, loads and stores that are shared by the kernels that give each thread one item."""

from typing import Any

from nvfp4.cuda_kernels.host.specs import ITEM_BYTES
from nvfp4.cuda_kernels.ptx import threads
from nvfp4.cuda_kernels.ptx.arithmetic import as_float, divide, make_widen_pair, narrow_double
from nvfp4.cuda_kernels.ptx.memory import (
    load_2,
    load_4,
    load_4_once,
    load_float,
    load_half,
    store_float,
    store_results,
)
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u64
from nvfp4.reference.formats import BLOCK

Block = tuple[float, ...]


@device
def item_index() -> int:
    """Returns this thread's index in the whole grid."""
    return u64(threads.cta_index()) * threads.cta_threads() + threads.thread_index()


@device
def read_scalar(pointer: int, value: float, stride: int, expert: int) -> float:
    """Returns an expert's value of a `specs.Scalar`, which is given here as its three fields."""
    return load_float(pointer + u64(stride) * u64(expert)) if pointer != 0 else value


@device
def write_multipliers(args: Any) -> None:
    """Stores x's global scale, or each expert's, as a factor for an epilogue. All threads must call it."""
    expert = item_index()
    while expert < u64(args.rows.experts if args.global_stride != 0 else 1):
        scale = read_scalar(args.global_pointer, args.global_value, args.global_stride, expert)
        store_float(args.multiplier_out + u64(4) * expert, divide(1.0, scale) if args.divide else scale)
        expert += u64(threads.cta_count()) * threads.cta_threads()


def make_load_block(dtype: str) -> DeviceFunction:
    """Builds `f(x, index)`, which returns the 16 values of a block as float32."""
    item_bytes = ITEM_BYTES[dtype]
    widen = make_widen_pair(dtype)

    @device
    def load_vector(i: int, address: int) -> tuple[int, ...]:
        return load_4(address + u64(16 * i))

    @device
    def value(i: int, vectors: tuple[tuple[int, ...], ...]) -> float:
        words, word = vectors[i * item_bytes // 16], i * item_bytes % 16 // 4
        if item_bytes == 8:
            return narrow_double(words[word], words[word + 1])
        return as_float(words[word]) if item_bytes == 4 else widen(words[word])[i % 2]

    load_vectors = static_map(BLOCK * item_bytes // 16, load_vector)
    values = static_map(BLOCK, value)

    @device
    def load_block(x: int, index: int) -> Block:
        return values(load_vectors(x + index * u64(BLOCK * item_bytes)))

    return load_block


def make_load_floats(dtype: str, count: int) -> DeviceFunction:
    """Builds `f(address)`, which returns `count` values as float32: either one, or those of 16 bytes.

    The 16 bytes should be data that is read only once.
    """
    item_bytes = ITEM_BYTES[dtype]
    widen = make_widen_pair(dtype)

    @device
    def load_one(address: int) -> Block:
        if item_bytes == 8:
            return (narrow_double(load_2(address)),)
        return (load_float(address) if item_bytes == 4 else widen(load_half(address))[0],)

    @device
    def value(i: int, words: tuple[int, ...]) -> float:
        return as_float(words[i]) if item_bytes == 4 else widen(words[i // 2])[i % 2]

    values = static_map(count, value)

    @device
    def load_vector(address: int) -> Block:
        return values(load_4_once(address))

    return load_one if count == 1 else load_vector


@device
def _offset(i: int, first: int, block: Block) -> float:
    return block[first + i]


def make_store_block(dtype: str) -> DeviceFunction:
    """Builds `f(out, index, block)`, which rounds 16 values to a 16-bit type and stores them."""
    store = store_results(dtype, 8)
    eight = static_map(8, _offset)

    @device
    def store_block(out: int, index: int, block: Block) -> None:
        store(out + index * u64(32), eight(0, block), 0, 1)
        store(out + index * u64(32) + u64(16), eight(8, block), 0, 1)

    return store_block

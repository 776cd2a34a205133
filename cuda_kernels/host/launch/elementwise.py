"""Launches the small kernels on raw addresses, whose shapes and alignment the callers have checked."""

from typing import NamedTuple

from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.runtime.device import Device, Grid
from nvfp4.cuda_kernels.runtime.signature import KernelSpec
from nvfp4.cuda_kernels.runtime.toolchain import has_dependent_launch
from nvfp4.reference.arrays import ceil_div

_SM_THREADS = 2048
_SORTING_THREADS = 32 * specs.Sort.threads  # Each CTA of the sort reads every id, so more would gain nothing.


class Queue(NamedTuple):
    """A device, and the stream on it that launches go to."""

    device: Device
    stream: int


def for_each(
    queue: Queue, spec: KernelSpec, arguments: tuple[object, ...], items: int, dependent: bool = False
) -> None:
    """Launches a kernel with a thread for each item.

    A `dependent` kernel waits for the previous one itself, so it may start early on cards that allow that.
    """
    ctas = max(ceil_div(items, spec.threads), 1)
    dependent = dependent and has_dependent_launch(queue.device.target)
    queue.device.launch(spec, arguments, Grid(ctas, dependent=dependent), queue.stream)


def amax(queue: Queue, dtype: str, arguments: specs.AmaxArguments) -> None:
    """Zeroes `arguments.maxima`, and launches the search for the largest magnitudes."""
    rows = arguments.rows
    spec = specs.Amax(dtype, rows.offsets != 0)
    queue.device.zero(arguments.maxima, rows.experts + 1, queue.stream)
    enough = min(arguments.blocks, queue.device.sms * _SM_THREADS)  # More would only add atomics.
    for_each(queue, spec, arguments, 32 * rows.m if spec.grouped else enough)


def quantize(
    queue: Queue, dtype: str, recipe: str, hardware_cvt: bool, arguments: specs.QuantizeArguments
) -> None:
    rows = arguments.rows
    spec = specs.Quantize(dtype, recipe, hardware_cvt, rows.offsets != 0)
    items = max(32 * rows.m, rows.experts) if spec.grouped else arguments.blocks
    for_each(queue, spec, arguments, items, spec.dependent)


def narrow(queue: Queue, dtype: str, x: int, out: int, blocks: int) -> None:
    """Launches the rounding of `blocks` blocks of 16 values to bfloat16."""
    for_each(queue, specs.Narrow(dtype), specs.NarrowArguments(x=x, out=out, blocks=blocks), blocks)


def fp8_tokens(queue: Queue, dtype: str, arguments: specs.Fp8TokensArguments) -> None:
    """Launches a CTA for each token. It has a thread for each block if it can, so that its loads overlap."""
    rows = arguments.rows
    spec = specs.Fp8Tokens(dtype, min(1 << (ceil_div(rows.row_blocks, 32) - 1).bit_length(), 32))
    for_each(queue, spec, arguments, rows.m * spec.threads, dependent=True)


def nf4(queue: Queue, direction: str, dtype: str, arguments: specs.Nf4Arguments) -> None:
    for_each(queue, specs.Nf4(direction, dtype), arguments, ceil_div(arguments.size, 2))


def dequantize(queue: Queue, format: str, dtype: str, arguments: specs.DequantizeArguments) -> None:
    few = arguments.words <= queue.device.sms * _SM_THREADS  # With so few, only latency counts.
    spec = specs.Dequantize(dtype, arguments.rows.offsets != 0, format, 1 if few else 4)
    if arguments.words:
        for_each(queue, spec, arguments, ceil_div(arguments.words, spec.words_per_thread), dependent=True)


def sort(queue: Queue, id_bytes: int, arguments: specs.SortArguments) -> None:
    for_each(queue, specs.Sort(id_bytes), arguments, min(arguments.slots, _SORTING_THREADS), dependent=True)


def gather(queue: Queue, piece_bytes: int, arguments: specs.GatherArguments) -> None:
    if arguments.top_k and arguments.pieces:
        for_each(
            queue, specs.Gather(piece_bytes), arguments, arguments.tokens * arguments.pieces, dependent=True
        )


def combine(queue: Queue, spec: specs.Combine, arguments: specs.CombineArguments) -> None:
    if arguments.pieces:
        for_each(queue, spec, arguments, arguments.tokens * arguments.pieces, dependent=True)

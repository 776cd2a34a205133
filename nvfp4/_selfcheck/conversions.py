"""Runs a card's conversions from float32 to E2M1 and E4M3, and compares their bytes with the oracle's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nvfp4._backends.gpu.memory import HostMemory
from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.host.launch import elementwise as launch
from nvfp4.cuda_kernels.runtime.device import Device
from nvfp4.cuda_kernels.runtime.toolchain import capability
from nvfp4.reference import formats
from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.parallel import map_chunks

_BATCH, _PIECE = 1 << 26, 1 << 18
_LISTED = 8  # the most mismatches that are listed for a group
_MAGNITUDES = {"e2m1": formats.E2M1_VALUES[:8], "e4m3": formats.E4M3_VALUES[: formats.E4M3_NAN]}


def conversions_of(device: Device) -> list[specs.Convert]:
    """Returns a spec for each `cvt` that the card has, and for the ordinary instructions that stand in."""
    built_for = capability(device.target)[:2]
    own = {"e2m1": built_for >= (10, 0), "e4m3": built_for >= (8, 9)}
    return [
        specs.Convert(format, hardware_cvt)
        for format in own
        for hardware_cvt in (True, False)
        if own[format] or not hardware_cvt
    ]


def edge_cases(format: str) -> dict[str, np.ndarray]:
    """Returns named groups of the float32 inputs that a conversion is most likely to get wrong."""
    sizes = _MAGNITUDES[format]
    limits = np.finfo(np.float32)
    ties, top = (sizes[:-1] + sizes[1:]) / 2, sizes[-1]
    groups: dict[str, Any] = {
        "order": sizes,  # They all differ, so a swap of nibbles or bytes shows.
        "ties": ties,
        "below ties": np.nextafter(ties, np.float32(0)),
        "above ties": np.nextafter(ties, top),
        "zeros": [0, limits.smallest_subnormal, limits.tiny],
        "saturation": [
            np.nextafter(top, limits.max),
            top * 29 / 28,
            top * 7 / 6,
            2 * top,
            limits.max,
            np.inf,
        ],
        "NaN": [np.nan],
    }
    return {name: np.concatenate([x := np.array(v, np.float32), -x]) for name, v in groups.items()}


def _expected(spec: specs.Convert, x: np.ndarray) -> np.ndarray:
    """Returns each value's code. Ordinary instructions give NaN the magnitude 0, as the quantizer needs."""
    codes = (formats.encode_e2m1 if spec.format == "e2m1" else formats.encode_e4m3)(x)
    if not spec.hardware_cvt and (nan := np.isnan(x)).any():
        codes[nan] = 0 if spec.format == "e2m1" else np.signbit(x[nan]) << 7
    return codes


def _run(device: Device, spec: specs.Convert, x: np.ndarray | None, first: int, count: int) -> np.ndarray:
    """Returns the bytes that the device converts x to, or with no x, `count` bit patterns from `first`."""
    memory = HostMemory(device, None)
    octets = ceil_div(count, 8)
    per_byte = 2 if spec.format == "e2m1" else 1
    source = 0 if x is None else memory.stage(np.pad(x, (0, -count % 8)), "x")
    out = memory.empty((8 * octets // per_byte,), "uint8")
    arguments = specs.ConvertArguments(x=source, out=memory.pointer(out), first=first, octets=octets)
    launch.for_each(memory.queue, spec, arguments, octets)
    return memory.download(out)[: count // per_byte]


class Group(NamedTuple):
    """The outcome of checking one group of inputs."""

    name: str
    checked: int
    mismatches: int
    first_mismatches: list[dict[str, Any]]
    expected: str | None = None  # all the group's bytes in hexadecimal, or None for `check_patterns`
    actual: str | None = None


def _compare(spec: specs.Convert, x: np.ndarray, got: np.ndarray) -> tuple[int, list[dict[str, Any]]]:
    """Returns the number of wrong codes, and a description of the first few."""
    expected, actual = _expected(spec, x), formats.unpack_nibbles(got) if spec.format == "e2m1" else got
    wrong = np.flatnonzero(expected != actual)
    return wrong.size, [
        {
            "input": str(x[i]),
            "bits": f"{x.view('u4')[i]:#010x}",
            "expected": int(expected[i]),
            "actual": int(actual[i]),
        }
        for i in wrong[:_LISTED]
    ]


def check_edges(device: Device, spec: specs.Convert) -> Iterator[Group]:
    """Checks a conversion on each group of `edge_cases`."""
    for name, x in edge_cases(spec.format).items():
        got, codes = _run(device, spec, x, 0, len(x)), _expected(spec, x)
        wanted = formats.pack_nibbles(codes) if spec.format == "e2m1" else codes
        yield Group(name, len(x), *_compare(spec, x, got), wanted.tobytes().hex(), got.tobytes().hex())


def check_patterns(device: Device, spec: specs.Convert, patterns: range = range(2**32)) -> Group:
    """Checks a conversion on every float32 whose bits are in `patterns`, a range of even length."""

    def check_batch(batch: range) -> list[tuple[int, list[dict[str, Any]]]]:
        got = _run(device, spec, None, batch.start, len(batch))
        per_byte = 2 if spec.format == "e2m1" else 1

        def compare(piece: slice) -> tuple[int, list[dict[str, Any]]]:
            x = np.arange(piece.start, piece.stop, dtype=np.uint32) + np.uint32(batch.start)
            return _compare(spec, x.view(np.float32), got[piece.start // per_byte : piece.stop // per_byte])

        return map_chunks(compare, len(batch), _PIECE)

    found = [
        f for start in range(0, len(patterns), _BATCH) for f in check_batch(patterns[start : start + _BATCH])
    ]
    listed = [mismatch for _, some in found for mismatch in some]
    return Group("every input", len(patterns), sum(count for count, _ in found), listed[:_LISTED])

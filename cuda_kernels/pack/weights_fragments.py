"""The kernel that packs row-major codes and scales into the layout of `layouts.panels`, and unpacks them.

A CTA takes one chunk. Each thread takes the code words of its lane and strip, and lanes t = 0 and 1 take the
scale words of their rows.
"""

from typing import NamedTuple

from nvfp4.cuda_kernels.host.layouts.panels import (
    CHUNK_CODE_BYTES,
    CHUNK_K,
    CODE_BITS,
    SCALE_NAN,
    SCALE_REBIAS,
    SCALE_ROTATION,
    recodes_scales,
)
from nvfp4.cuda_kernels.host.specs import ExpandArguments, Repack, RepackArguments
from nvfp4.cuda_kernels.numerics.minifloats import decode_e4m3, encode_e4m3_magnitude
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import as_bits, as_float, rotate_left
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_fold, static_map, u32, u64
from nvfp4.reference.formats import BLOCK, E2M1, E4M3_NAN, NF4, look_up


class Place(NamedTuple):
    """The part of the packed weights that one thread moves. Its lane is 4g + t."""

    panel: int
    k: int  # where the chunk starts
    strip: int
    g: int
    t: int
    codes: int  # the address of the thread's four code words
    scales: int  # the address of the thread's scales


class Source(NamedTuple):
    """The addresses of the row-major code byte and scale byte at some k. Both are 0 for padding."""

    codes: int
    scale: int


@device
def find_place(args: RepackArguments | ExpandArguments, scale_bytes: int) -> Place:
    chunks = u32((args.k + CHUNK_K - 1) // CHUNK_K)
    chunk = threads.cta_index()
    thread = threads.thread_index()
    strip, g, t = thread >> 5, (thread >> 2) & 7, thread & 3
    start = args.packed + u64(chunk) * u64(CHUNK_CODE_BYTES + 32 * scale_bytes)
    scales = start + u64(CHUNK_CODE_BYTES + (4 * g + 2 * strip + t) * scale_bytes)
    return Place(
        u32(chunk // chunks), u32(chunk % chunks * CHUNK_K), strip, g, t, start + u64(16 * thread), scales
    )


@device
def row_of(paired: int, panel: int, strip: int, half: int, g: int) -> int:
    """Returns which row of its matrix is row g of a strip's half."""
    return 2 * g + (16 * panel + strip if paired else 32 * panel + 16 * strip + half)


@device
def find_source(args: RepackArguments, panel: int, strip: int, half: int, g: int, k: int) -> Source:
    """Returns where row g of a strip's half comes from in the row-major weights, at this k."""
    paired = args.codes1 != 0
    row = row_of(paired, panel, strip, half, g)
    if row >= args.n or k >= args.k:
        return Source(u64(0), u64(0))
    codes, scales = (args.codes1, args.scales1) if paired and half == 1 else (args.codes0, args.scales0)
    position = row * args.k + k
    return Source(codes + u64(position // 2), scales + u64(position * args.scale_bytes // CHUNK_K))


@device
def source_of(args: RepackArguments, place: Place, half: int, k: int) -> Source:
    return find_source(args, place.panel, place.strip, half, place.g, place.k + k)


@device
def _code_byte_address(args: RepackArguments, place: Place, step: int, register: int) -> int:
    return source_of(args, place, register % 2, 16 * step + 8 * (register // 2) + 2 * place.t).codes


@device
def _scale_address(args: RepackArguments, place: Place, byte: int) -> int:
    return source_of(args, place, byte // 2, BLOCK * (2 * place.t + byte % 2)).scale


@device
def _bit_place(register: int, bit: int) -> int:
    """Returns where a packed word keeps one bit of the byte that holds a register's two codes."""
    return (CODE_BITS[register][bit % 4] + 16 * (bit // 4)) % 32


@device
def _scatter_bit(bit: int, word: int, register: int, byte: int) -> int:
    return u32(word | (((byte >> bit) & 1) << _bit_place(register, bit)))


@device
def _gather_bit(bit: int, byte: int, register: int, word: int) -> int:
    return u32(byte | (((word >> _bit_place(register, bit)) & 1) << bit))


_scatter, _gather = static_fold(8, _scatter_bit), static_fold(8, _gather_bit)


@device
def pack_scale(scale: int) -> int:
    """Recodes an E4M3 scale byte as `layouts.panels` describes."""
    if scale == 0 or scale == E4M3_NAN:
        return u32(SCALE_NAN if scale else 0)
    return u32(((as_bits(decode_e4m3(scale)) >> 20) - SCALE_REBIAS) & 0xFF)


@device
def unpack_scale(byte: int) -> int:
    if byte == 0 or byte == SCALE_NAN:
        return u32(E4M3_NAN if byte else 0)
    return encode_e4m3_magnitude(as_float((byte + SCALE_REBIAS) << 20))


@device
def _insert_byte(word: int, register: int, byte: int) -> int:
    return u32(word | byte << (8 * register))


@device
def _extract_byte(zero: int, register: int, word: int) -> int:
    return u32(word >> (8 * register))


# For each element type, one function puts a byte of codes into a packed word and another takes it out.
CODE_MOVERS = {E2M1: (_scatter, _gather), NF4: (_insert_byte, _extract_byte)}


@device
def _pack_nvfp4_scales(args: RepackArguments, place: Place) -> None:
    word = 0
    for byte in range(4):
        address = _scale_address(args, place, byte)
        scale = memory.load_byte(address) if address != 0 else u32(0)
        if scale > E4M3_NAN:
            memory.atomic_max(args.largest_scale, scale)
        word |= pack_scale(scale) << (8 * byte)
    memory.store_word(place.scales, rotate_left(word, SCALE_ROTATION))


@device
def _unpack_nvfp4_scales(args: RepackArguments, place: Place) -> None:
    word = rotate_left(memory.load_word(place.scales), 32 - SCALE_ROTATION)
    for byte in range(4):
        address = _scale_address(args, place, byte)
        if address != 0:
            memory.store_byte(address, unpack_scale((word >> (8 * byte)) & 0xFF))


def _make_move_scales(spec: Repack) -> DeviceFunction:
    """Builds `f(args, place)`, which packs or unpacks a thread's scales."""
    packs = spec.direction == "pack"
    scale_bytes = spec.layout.scale_bytes
    if recodes_scales(spec.layout.form):
        return _pack_nvfp4_scales if packs else _unpack_nvfp4_scales
    k_per_byte = CHUNK_K // max(scale_bytes, 1)

    @device
    def copy_scales(args: RepackArguments, place: Place) -> None:
        for byte in range(scale_bytes):
            address = source_of(args, place, place.t, byte * k_per_byte).scale
            packed = place.scales + u64(byte)
            if packs:
                memory.store_byte(packed, memory.load_byte(address) if address != 0 else u32(0))
            elif address != 0:
                memory.store_byte(address, memory.load_byte(packed))

    return copy_scales


def build(spec: Repack, target: str) -> DeviceFunction:
    """Builds the kernel that packs one format into fragments, or the one that unpacks it."""
    scatter, gather = look_up(CODE_MOVERS, spec.layout.form.element, "packer of fragments")
    packs = spec.direction == "pack"
    scale_bytes = spec.layout.scale_bytes
    move_scales = _make_move_scales(spec)

    @device
    def pack_register(register: int, word: int, args: RepackArguments, place: Place, step: int) -> int:
        address = _code_byte_address(args, place, step, register)
        return scatter(word, register, memory.load_byte(address)) if address != 0 else word

    @device
    def unpack_register(register: int, word: int, args: RepackArguments, place: Place, step: int) -> None:
        address = _code_byte_address(args, place, step, register)
        if address != 0:
            memory.store_byte(address, gather(u32(0), register, word))

    pack_word, unpack_word = static_fold(4, pack_register), static_map(4, unpack_register)

    def kernel(args: RepackArguments) -> None:
        place = find_place(args, scale_bytes)
        for step in range(CHUNK_K // 16):
            if packs:
                memory.store_word(place.codes + u64(4 * step), pack_word(u32(0), args, place, step))
            else:
                unpack_word(memory.load_word(place.codes + u64(4 * step)), args, place, step)
        if place.t < 2:
            move_scales(args, place)

    return kernel

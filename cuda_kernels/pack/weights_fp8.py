"""The kernel that packs weights into the layout of `layouts.fp8_panels`, and unpacks them.

Its threads divide the work as those of `weights_fragments` do.
"""

from nvfp4.cuda_kernels.host.layouts.fp8_panels import NAN_INDEX, STEP_K
from nvfp4.cuda_kernels.host.layouts.panels import recodes_scales
from nvfp4.cuda_kernels.host.specs import Repack, RepackArguments
from nvfp4.cuda_kernels.numerics.minifloats import E2M1_SIGNS
from nvfp4.cuda_kernels.pack.weights_fragments import Place, find_place, pack_scale, source_of, unpack_scale
from nvfp4.cuda_kernels.ptx import memory
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, u32, u64
from nvfp4.reference.formats import BLOCK, E4M3_NAN


def _make_move_codes(packs: bool) -> DeviceFunction:
    @device
    def move_signs(word: int) -> int:
        moved = u32(word & ~E2M1_SIGNS)
        for code in range(8):
            plain, packed = 4 * code + 3, 8 * (code % 4) + (7 if code < 4 else 3)
            moved |= u32((word >> plain & 1) << packed if packs else (word >> packed & 1) << plain)
        return u32(moved)

    @device
    def move_codes(args: RepackArguments, place: Place, step: int, half: int) -> None:
        address = source_of(args, place, half, STEP_K * step + 8 * place.t).codes
        packed = place.codes + u64(8 * step + 4 * half)
        if packs:
            memory.store_word(packed, move_signs(memory.load_word(address)) if address != 0 else u32(0))
        elif address != 0:
            memory.store_word(address, move_signs(memory.load_word(packed)))

    return move_codes


def _make_move_scale(packs: bool, nvfp4: bool) -> DeviceFunction:
    @device
    def offset_by(index: int, offset: int) -> int:
        """Shifts an index, unless it stands for NaN or for zero."""
        return u32(index if index == NAN_INDEX or (nvfp4 and index == 0) else (index + offset) & 0xFF)

    @device
    def move_scale(args: RepackArguments, place: Place, byte: int) -> None:
        # Lanes 0 and 1 take the even and the odd blocks of NVFP4, and the two halves of MXFP4.
        half = u32(byte // 2) if nvfp4 else u32(place.t)
        address = source_of(args, place, half, STEP_K * (byte % 2) + (BLOCK * place.t if nvfp4 else 0)).scale
        offset, packed = args.index_offset1 if half == 1 else args.index_offset0, place.scales + u64(byte)
        if packs:
            scale = memory.load_byte(address) if address != 0 else u32(0)
            if nvfp4 and scale > E4M3_NAN:
                memory.atomic_max(args.largest_scale, scale)
            memory.store_byte(packed, offset_by(pack_scale(scale) if nvfp4 else scale, offset))
        elif address != 0:
            index = offset_by(memory.load_byte(packed), 256 - offset)
            memory.store_byte(address, unpack_scale(index) if nvfp4 else index)

    return move_scale


def build(spec: Repack, target: str) -> DeviceFunction:
    packs, scale_bytes = spec.direction == "pack", spec.layout.scale_bytes
    move_codes, move_scale = (
        _make_move_codes(packs),
        _make_move_scale(packs, recodes_scales(spec.layout.form)),
    )

    def kernel(args: RepackArguments) -> None:
        place = find_place(args, scale_bytes)
        for word in range(4):
            move_codes(args, place, word // 2, word % 2)
        for byte in range(scale_bytes if place.t < 2 else 0):
            move_scale(args, place, byte)

    return kernel

"""Tensor memory and the tensor core that works in it ("tcgen05"). An address is (lane << 16) | column.

`ctas` is 1, or 2 where a pair of CTAs forms one product. The first of a pair then copies, multiplies
and commits for both.
"""

from nvfp4.cuda_kernels.ptx.mma import registers
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, asm

LANE = 1 << 16
DESCRIPTOR_UNIT = 16
DESCRIPTOR_ADDRESS = 0x3FFFF  # In a cluster, a shared address has the CTA's rank above these bits.

_VERSION = 1 << 46
# Codes have no swizzle. The next 32 k of 8 rows lie 128 bytes on, and the next 8 rows 256.
_CODES = _VERSION | (256 // DESCRIPTOR_UNIT) << 32 | (128 // DESCRIPTOR_UNIT) << 16
_SCALES = _VERSION | (128 // DESCRIPTOR_UNIT) << 32  # 32 contiguous rows of 16 bytes
_SWIZZLED = {64: 4 << 61, 128: 2 << 61}  # by the bytes in a row
_KINDS = {
    "mxf4nvf4": "mxf4nvf4.block_scale.block16",
    "mxf4": "mxf4.block_scale.block32",
    "mxf8f6f4": "mxf8f6f4.block_scale.block32",
    "f8f6f4": "f8f6f4",
}

# These go around ordinary barriers, which do not order these asynchronous operations by themselves.
fence_before_sync = asm("tcgen05.fence::before_thread_sync;")
fence_after_sync = asm("tcgen05.fence::after_thread_sync;")
wait_for_stores = asm("tcgen05.wait::st.sync.aligned;")


def _descriptor(name: str, fields: int, start: str) -> str:
    low, high = f"{name}_low", f"{name}_high"
    return (
        f".reg .b32 {low}, {high}; .reg .b64 {name}; or.b32 {low}, {start}, {fields & 0xFFFF_FFFF}; "
        f"mov.b32 {high}, {fields >> 32}; mov.b64 {name}, {{{low}, {high}}};"
    )


def _codes(swizzle: int) -> int:
    """Returns a descriptor's fields for rows of `swizzle` bytes, or for a slab if that is 0."""
    return _VERSION | _SWIZZLED[swizzle] | (8 * swizzle // DESCRIPTOR_UNIT) << 32 if swizzle else _CODES


def allocate(columns: int, ctas: int) -> DeviceFunction:
    """Builds `f(shared address for the result)`, for a whole warp. It is the CTA's only allocation."""
    return asm(
        f"tcgen05.alloc.cta_group::{ctas}.sync.aligned.shared::cta.b32 [$0], {columns}; "
        f"tcgen05.relinquish_alloc_permit.cta_group::{ctas}.sync.aligned;",
        "",
        "r",
    )


def free(columns: int, ctas: int) -> DeviceFunction:
    return asm(f"tcgen05.dealloc.cta_group::{ctas}.sync.aligned.b32 $0, {columns};", "", "r")


def copy_scales(ctas: int) -> DeviceFunction:
    """Builds `f(tensor address, shared start)`, which copies 128x4 scales to four columns of every lane."""
    copy = f"tcgen05.cp.cta_group::{ctas}.32x128b.warpx4 [$0], tile;"
    return asm(f"{{{_descriptor('tile', _SCALES, '$1')} {copy}}}", "", "rr")


def _shape(kind: str, x_format: str, rows: int, tokens: int) -> int:
    """Returns the instruction descriptor, without the scale ids."""
    e2m1, e4m3 = 5 if "f8" in kind else 1, 0
    types = e2m1 << 7 | (e4m3 if x_format == "fp8" else e2m1) << 10
    float32_acc, e8m0_scales = 1 << 4, 1 << 23
    extra = {"mxf4nvf4": 0, "mxf4": e8m0_scales, "mxf8f6f4": e8m0_scales, "f8f6f4": float32_acc}[kind]
    return types | extra | (tokens // 8) << 17 | (rows // 16) << 24


def multiply(
    kind: str, x_format: str, rows: int, tokens: int, ctas: int, swizzles: tuple[int, int], step: int
) -> DeviceFunction:
    """Builds `f(acc, weight codes, x codes, weight scales, x scales, whether to accumulate)`, for one MMA.

    Codes are shared starts in descriptor units, and the other three are in tensor memory. `swizzles` are
    those of the weights and of x. `step` picks a byte of the scales, which "f8f6f4" ignores.
    """
    shape, scales = _shape(kind, x_format, rows, tokens), ""
    if kind != "f8f6f4":
        shape, scales = shape | step << 4 | step << 29, "[$3], [$4], "
    weights, x = map(_codes, swizzles)
    return asm(
        f"{{{_descriptor('a', weights, '$1')} {_descriptor('b', x, '$2')}\n\t"
        f".reg .b32 shape; mov.b32 shape, {shape}; .reg .pred p; setp.ne.u32 p, $5, 0;\n\t"
        f"tcgen05.mma.cta_group::{ctas}.kind::{_KINDS[kind]} [$0], a, b, shape, {scales}p;}}",
        "",
        "rrrrrr",
    )


def multiply_16_bit(dtype: str, rows: int, tokens: int, ctas: int) -> DeviceFunction:
    """Builds `f(acc, weights, x, whether to accumulate)`, for one MMA whose weights are in tensor memory."""
    kind, float32_acc = ["float16", "bfloat16"].index(dtype), 1 << 4
    shape = float32_acc | kind << 7 | kind << 10 | (tokens // 8) << 17 | (rows // 16) << 24
    return asm(
        f"{{{_descriptor('b', _codes(128), '$2')}\n\t"
        f".reg .b32 shape; mov.b32 shape, {shape}; .reg .pred p; setp.ne.u32 p, $3, 0;\n\t"
        f"tcgen05.mma.cta_group::{ctas}.kind::f16 [$0], [$1], b, shape, p;}}",
        "",
        "rrrr",
    )


def commit(ctas: int) -> DeviceFunction:
    """Builds `f(barrier)`, which arrives there in each CTA once all this thread's earlier work is done."""
    name = f"tcgen05.commit.cta_group::{ctas}.mbarrier::arrive::one.shared::cluster"
    if ctas == 1:
        return asm(f"{name}.b64 [$0];", "", "r")
    return asm(f"{{.reg .b16 both; mov.b16 both, 3; {name}.multicast::cluster.b64 [$0], both;}}", "", "r")


def store_row(columns: int) -> DeviceFunction:
    """Builds `f(address, words)`, by which each thread of a warp stores some columns of its own lane."""
    return asm(
        f"tcgen05.st.sync.aligned.32x32b.x{columns}.b32 [$0], {registers(1, columns)};",
        "",
        "r" * (1 + columns),
    )


def load_panel(tokens: int) -> DeviceFunction:
    """Builds `f(address)`, which loads 32 lanes of accumulators as quads, and waits.

    Lane 4g + t gets rows g and g + 8 at tokens t and t + 4 of each octet. The shape 16x256b would give the
    layout of `mma.sync`, but a bank conflict halves its rate.
    """
    octets, lines = tokens // 8, []
    for strip in range(2):
        done = 0
        while done < octets:
            count = 1 << (octets - done).bit_length() - 1  # A load takes a power of two.
            quads = range(strip * octets + done, strip * octets + done + count)
            outputs = ", ".join(f"${4 * quad + i}" for quad in quads for i in (0, 2, 1, 3))
            lines.append(f"add.u32 at, ${tokens}, {16 * strip * LANE + 8 * done};")
            lines.append(f"tcgen05.ld.sync.aligned.16x128b.x{2 * count}.b32 {{{outputs}}}, [at];")
            done += count
    text = "\n\t".join([".reg .b32 at;", *lines, "tcgen05.wait::ld.sync.aligned;"])
    return asm(f"{{{text}}}", "f" * tokens, "r", nest=4)

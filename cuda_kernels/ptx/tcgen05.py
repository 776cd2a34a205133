"""Tensor memory and the tensor core that works in it ("tcgen05"). An address is (lane << 16) | column.

`blocks` is 1, or 2 where a pair of blocks forms one product. The first of a pair then copies, multiplies
and commits for both.
"""

from nvfp4.cuda_kernels.ptx.mma import registers
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, asm

LANE = 1 << 16
DESCRIPTOR_UNIT = 16
DESCRIPTOR_ADDRESS = 0x3FFFF  # in a cluster, a shared address has the block's rank above these bits

_VERSION = 1 << 46
# No swizzle. The next 32 k of 8 rows lie 128 bytes on, and the next 8 rows 256.
_CODES = _VERSION | (256 // DESCRIPTOR_UNIT) << 32 | (128 // DESCRIPTOR_UNIT) << 16
_SCALES = _VERSION | (128 // DESCRIPTOR_UNIT) << 32  # 32 contiguous rows of 16 bytes
_E2M1 = 1

# Around ordinary barriers, which do not order these asynchronous operations by themselves.
fence_before_sync = asm("tcgen05.fence::before_thread_sync;")
fence_after_sync = asm("tcgen05.fence::after_thread_sync;")


def _descriptor(name: str, fields: int, start: str) -> str:
    low, high = f"{name}_low", f"{name}_high"
    return (
        f".reg .b32 {low}, {high}; .reg .b64 {name}; or.b32 {low}, {start}, {fields & 0xFFFF_FFFF}; "
        f"mov.b32 {high}, {fields >> 32}; mov.b64 {name}, {{{low}, {high}}};"
    )


def allocate(columns: int, blocks: int) -> DeviceFunction:
    """`f(shared address for the result)`, by a whole warp. It is the block's only allocation."""
    return asm(
        f"tcgen05.alloc.cta_group::{blocks}.sync.aligned.shared::cta.b32 [$0], {columns}; "
        f"tcgen05.relinquish_alloc_permit.cta_group::{blocks}.sync.aligned;",
        "",
        "r",
    )


def free(columns: int, blocks: int) -> DeviceFunction:
    return asm(f"tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 $0, {columns};", "", "r")


def copy_scales(blocks: int) -> DeviceFunction:
    """`f(tensor address, shared start in descriptor units)`: a 128x4 tile, to four columns of every lane."""
    copy = f"tcgen05.cp.cta_group::{blocks}.32x128b.warpx4 [$0], tile;"
    return asm(f"{{{_descriptor('tile', _SCALES, '$1')} {copy}}}", "", "rr")


def multiply(rows: int, tokens: int, blocks: int) -> DeviceFunction:
    """`f(sums, weight codes, x codes, weight scales, x scales, whether to add to the sums)`, for 64 k.

    Codes are shared starts in descriptor units. The other three are in tensor memory.
    """
    shape = _E2M1 << 7 | _E2M1 << 10 | (tokens // 8) << 17 | (rows // 16) << 24  # UE4M3 scales are 0
    return asm(
        f"{{{_descriptor('a', _CODES, '$1')} {_descriptor('b', _CODES, '$2')}\n\t"
        f".reg .b32 shape; mov.b32 shape, {shape}; .reg .pred p; setp.ne.u32 p, $5, 0;\n\t"
        f"tcgen05.mma.cta_group::{blocks}.kind::mxf4nvf4.block_scale.block16 "
        "[$0], a, b, shape, [$3], [$4], p;}",
        "",
        "rrrrrr",
    )


def commit(blocks: int) -> DeviceFunction:
    """`f(barrier)` arrives there, in each of the blocks, once all this thread's earlier work is done."""
    name = f"tcgen05.commit.cta_group::{blocks}.mbarrier::arrive::one.shared::cluster"
    if blocks == 1:
        return asm(f"{name}.b64 [$0];", "", "r")
    return asm(f"{{.reg .b16 both; mov.b16 both, 3; {name}.multicast::cluster.b64 [$0], both;}}", "", "r")


def load_panel(tokens: int) -> DeviceFunction:
    """`f(address)` gives the sums of 32 lanes as the accumulators of `mma`. It waits for them."""
    per_strip = tokens // 2
    load = f"tcgen05.ld.sync.aligned.16x256b.x{tokens // 8}.b32"
    return asm(
        f"{{.reg .b32 below; add.u32 below, ${tokens}, {16 * LANE};\n\t"
        f"{load} {registers(0, per_strip)}, [${tokens}];\n\t"
        f"{load} {registers(per_strip, per_strip)}, [below];\n\t"
        "tcgen05.wait::ld.sync.aligned;}",
        "f" * tokens,
        "r",
        nest=4,
    )

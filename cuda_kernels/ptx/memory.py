"""Loads, stores and TMA copies. Shared addresses have 32 bits and global ones 64."""

from nvfp4.cuda_kernels.ptx.arithmetic import TYPES
from nvfp4.cuda_kernels.runtime.numba_glue import SHARED_SYMBOL, DeviceFunction, asm

shared_base = asm(f"mov.u32 $0, {SHARED_SYMBOL};", "r", pure=True)

load_shared_half = asm("ld.shared.u16 $0, [$1];", "r", "r")
load_shared_word = asm("ld.shared.b32 $0, [$1];", "r", "r")
load_shared_2 = asm("ld.shared.v2.b32 {$0, $1}, [$2];", "rr", "r")
load_shared_4 = asm("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "rrrr", "r")
load_shared_4f = asm("ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];", "ffff", "r")
load_shared_2f = asm("ld.shared.v2.f32 {$0, $1}, [$2];", "ff", "r")
store_shared_byte = asm("st.shared.u8 [$0], $1;", "", "rr")
store_shared_word = asm("st.shared.b32 [$0], $1;", "", "rr")
store_shared_2 = asm("st.shared.v2.b32 [$0], {$1, $2};", "", "rrr")
store_shared_2f = asm("st.shared.v2.f32 [$0], {$1, $2};", "", "rff")
shared_increment = asm("atom.shared.add.u32 $0, [$1], 1;", "r", "r")  # It returns the old value.
store_shared_4f = asm("st.shared.v4.f32 [$0], {$1, $2, $3, $4};", "", "rffff")
# The next two loads return -0 unless their last operand is true.
_OR_NOTHING = ".reg .pred p; setp.ne.u32 p, ${}, 0; " + "".join(
    f"mov.f32 ${i}, 0f80000000; " for i in range(4)
)
load_shared_4f_if = asm(
    "{" + _OR_NOTHING.format(5) + "@p ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];}", "ffff", "rr"
)
# `f(address, rank, condition)` loads from the same place in another CTA of the cluster. A predicated
# `mapa` would keep its register live through the whole kernel.
load_cluster_4f_if = asm(
    "{.reg .b32 a; "
    + _OR_NOTHING.format(6)
    + "selp.u32 a, $5, 0, p; mapa.shared::cluster.u32 a, $4, a; "
    + "@p ld.shared::cluster.v4.f32 {$0, $1, $2, $3}, [a];}",
    "ffff",
    "rrr",
)

# `f(start, index)` is not pure, or the compiler would keep each index in 64 bits, ready to be added.
piece_address = asm("mad.wide.u32 $0, $2, 16, $1;", "l", "lr")

load_byte = asm("ld.global.u8 $0, [$1];", "r", "l")
load_half = asm("ld.global.u16 $0, [$1];", "r", "l")
load_word = asm("ld.global.b32 $0, [$1];", "r", "l")
load_float = asm("ld.global.f32 $0, [$1];", "f", "l")
# `f(address, index, limit)` returns 0 unless index < limit.
load_float_if = asm(
    "{.reg .pred p; setp.lt.s32 p, $2, $3; mov.f32 $0, 0f00000000; @p ld.global.f32 $0, [$1];}", "f", "lrr"
)
load_2 = asm("ld.global.v2.b32 {$0, $1}, [$2];", "rr", "l")
load_4 = asm("ld.global.v4.b32 {$0, $1, $2, $3}, [$4];", "rrrr", "l")
# This is for data that is read only once. It leaves L2 first, and so spares what is there and not yet read.
load_4_once = asm("ld.global.cs.v4.b32 {$0, $1, $2, $3}, [$4];", "rrrr", "l")
# This lets L2 drop a line that it would otherwise write back. The line's bytes are then undefined.
discard_line = asm("discard.global.L2 [$0], 128;", "", "l")
store_byte = asm("st.global.u8 [$0], $1;", "", "lr")
store_half = asm("st.global.u16 [$0], $1;", "", "lr")
store_word = asm("st.global.b32 [$0], $1;", "", "lr")
store_float = asm("st.global.f32 [$0], $1;", "", "lf")
store_2 = asm("st.global.v2.b32 [$0], {$1, $2};", "", "lrr")
store_4 = asm("st.global.v4.b32 [$0], {$1, $2, $3, $4};", "", "lrrrr")
atomic_max = asm("red.global.max.u32 [$0], $1;", "", "lr")


def store_results(dtype: str, count: int) -> DeviceFunction:
    """Builds `f(address, values, index, limit)`, which stores `count` floats as `dtype` if index < limit.

    A predicate in place of a branch lets ptxas interleave the work on many results.
    """
    values = [f"${i + 1}" for i in range(count)]
    if dtype == "float32":
        convert, kind, words = "", "f32", values
    elif count == 1:
        convert, kind, words = f".reg .b16 w; cvt.rn.{TYPES[dtype]}.f32 w, $1;", "b16", ["w"]
    else:
        kind, words = "b32", [f"w{i}" for i in range(count // 2)]
        convert = "".join(
            f".reg .b32 {word}; cvt.rn.{TYPES[dtype]}x2.f32 {word}, {high}, {low}; "
            for word, low, high in zip(words, values[0::2], values[1::2], strict=True)
        )
    operand = (
        f"v{len(words)}.{kind} [$0], {{{', '.join(words)}}}" if len(words) > 1 else f"{kind} [$0], {words[0]}"
    )
    test = f".reg .pred p; setp.lt.s32 p, ${count + 1}, ${count + 2};"
    return asm(f"{{{test} {convert} @p st.global.{operand};}}", "", f"l{'f' * count}rr")


# One thread starts a TMA copy of a tile with `f(destination, map, coordinates, barrier[, policy])`.
# The barrier is credited the whole box, zero fill included.
_TENSOR_COPY = "cp.async.bulk.tensor.{}d.shared::cta.global.mbarrier::complete_tx::bytes"
copy_tile_2d = asm(_TENSOR_COPY.format(2) + " [$0], [$1, {$2, $3}], [$4];", "", "rlrrr")
# This one copies to the same place in both CTAs of a cluster of two.
copy_tile_2d_to_pair = asm(
    "{.reg .b16 both; mov.b16 both, 3; "
    + _TENSOR_COPY.format(2).replace("::cta", "::cluster")
    + ".multicast::cluster [$0], [$1, {$2, $3}], [$4], both;}",
    "",
    "rlrrr",
)
copy_tile_3d = asm(
    _TENSOR_COPY.format(3) + ".L2::cache_hint [$0], [$1, {$2, $3, $4}], [$5], $6;", "", "rlrrrrl"
)
# `f(destination, source, bytes, barrier)` copies contiguous bytes. With a `.shared::cluster` destination,
# sm_120 would use a slow path.
copy_bytes = asm(
    "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];", "", "rlrr"
)
prefetch_bytes = asm("cp.async.bulk.prefetch.L2.global [$0], $1;", "", "lr")
prefetch_tensor_map = asm("prefetch.tensormap [$0];", "", "l")
evict_first_policy = asm("createpolicy.fractional.L2::evict_first.b64 $0;", "l", pure=True)
evict_normal_policy = asm("createpolicy.fractional.L2::evict_normal.b64 $0;", "l", pure=True)

# With `cp.async` each thread calls `f(destination, source, exists)`, which writes zeros unless `exists`.
_COPY = "{{.reg .pred p; .reg .b32 n; setp.ne.u32 p, $2, 0; selp.u32 n, {1}, 0, p; {0} [$0], [$1], {1}, n;}}"
copy_16 = asm(_COPY.format("cp.async.cg.shared.global", 16), "", "rlr")
copy_4 = asm(_COPY.format("cp.async.ca.shared.global", 4), "", "rlr")
commit_copies = asm("cp.async.commit_group;")
# This makes one arrival at a barrier for each thread, once that thread's copies are done.
arrive_after_copies = asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", "", "r")


def wait_for_copies(pending: int) -> DeviceFunction:
    """Builds `f()`, which waits until at most `pending` of the thread's `cp.async` groups are unfinished."""
    return asm(f"cp.async.wait_group {pending};")

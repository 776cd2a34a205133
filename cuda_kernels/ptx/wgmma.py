"""Warpgroup matrix multiplication ("wgmma"), with A in registers and B in shared memory.

Its accumulators are those of `mma`.
"""

from nvfp4.cuda_kernels.ptx.arithmetic import TYPES
from nvfp4.cuda_kernels.ptx.mma import registers
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, asm

# This is the high word of a matrix descriptor: a 128-byte swizzle, and 8 rows every 1024 bytes.
# The low word is the address in units of 16 bytes; its leading offset is unused under a swizzle.
_DESCRIPTOR_HIGH = (1 << 30) | (1024 >> 4)
DESCRIPTOR_UNIT = 16
STEP_UNITS = 32 // DESCRIPTOR_UNIT  # One step is 16 values of k, or 32 in FP8.

wait_all_but_one = asm("wgmma.wait_group.sync.aligned 1;")


def wait_all(count: int) -> DeviceFunction:
    """Builds `acc = f(acc)`. Passing the accumulators through stops the compiler from reading them early."""
    return asm("wgmma.wait_group.sync.aligned 0;", "f" * count, tied=True, nest=4)


def multiply_and_commit(dtype: str, tokens: int, strips: int, steps: int) -> DeviceFunction:
    """Builds `acc = f(acc, fragments, descriptor)`, which commits `steps` steps of every strip.

    `fragments` is [step][strip][4 registers] and `descriptor` the low word for the first step. The
    fence is in the same snippet, so that every register is written before it.
    """
    # FP8 has no option to transpose B.
    kind, k, options = ("e4m3", 32, "1, 1, 1") if dtype == "fp8" else (TYPES[dtype], 16, "1, 1, 1, 0")
    per_strip, acc, words = tokens // 2, strips * tokens // 2, 4 * strips * steps

    lines = [
        f".reg .b32 low, high; .reg .b64 b; mov.b32 high, {_DESCRIPTOR_HIGH};",
        "wgmma.fence.sync.aligned;",
    ]
    for step in range(steps):
        lines.append(f"add.u32 low, ${2 * acc + words}, {step * STEP_UNITS}; mov.b64 b, {{low, high}};")
        for strip in range(strips):
            d = registers(strip * per_strip, per_strip)
            a = registers(2 * acc + 4 * (step * strips + strip), 4)
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n{tokens}k{k}.f32.{kind}.{kind} {d}, {a}, b, {options};"
            )
    lines.append("wgmma.commit_group.sync.aligned;")
    return asm("{" + "\n\t".join(lines) + "}", "f" * acc, "r" * (words + 1), tied=True, nest=4)

"""Reads each tile's registers, shared memory and main loop from its machine code. It needs no GPU."""

import re

from nvfp4._backends.select import BACKENDS
from nvfp4.cuda_kernels.host.families import FAMILIES, gemm_spec
from nvfp4.cuda_kernels.host.layouts.slabs import FP8_FRAGMENTS
from nvfp4.cuda_kernels.host.specs import Epilogue
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.runtime.compiler import compile_kernel
from nvfp4.cuda_kernels.runtime.toolchain import Binary, disassemble, versions
from nvfp4.reference.operations import OPERATIONS

_INSTRUCTION = re.compile(r"\*/\s+(?:@\S+ )?([A-Z]\w*)")
_LOADS = ("LDS", "LDSM", "LDGSTS", "UTCCP")


def main_loop(machine_code: str) -> list[str]:
    """Returns the instructions of the shortest loop around the MMAs, or the decoder warps' loop if any."""
    lines = machine_code.splitlines()
    names = [match[1] if (match := _INSTRUCTION.search(line)) else "" for line in lines]
    marker = "STTM" if "STTM" in names else "MMA"
    marked = [i for i, name in enumerate(names) if name.endswith(marker)]
    loops = [
        slice(lines.index(f"{branch[1]}:"), i + 1)
        for i, line in enumerate(lines)
        if i > marked[-1] and (branch := re.search(r"BRA.*`\((\S+)\)", line))
    ]
    around = [names[loop] for loop in loops if loop.start < marked[0]]
    return [name for name in min(around, key=len) if name]


def build(tile: Tile, backend: str) -> Binary:
    """Builds the dense SwiGLU call with bfloat16 results, on a backend's layout and for its first card."""
    quantized = FAMILIES[tile.family].block_scaled
    epilogue = Epilogue(OPERATIONS["gate_up_swiglu"], "bfloat16")
    x_dtype = tile.compute or ("nvfp4" if quantized else "bfloat16")
    layout = FP8_FRAGMENTS if tile.compute else BACKENDS[backend].layout
    spec = gemm_spec(tile, x_dtype, epilogue, layout, x_in_place=quantized)
    return compile_kernel(spec, "sm_80" if backend == "sm80" else BACKENDS[backend].targets[0])


def _row(tile: Tile) -> tuple[object, ...]:
    binary = build(tile, tile.backend)
    loop, (fewer, more) = main_loop(disassemble(binary.cubin)), getattr(tile, "register_split", (None, None))
    return (
        f"`{tile.family}`",
        tile,
        tile.stages,
        tile.threads,
        f"{more} and {fewer}" if more else binary.registers,
        f"{tile.shared_bytes / 1024:.1f}",
        len(loop),
        sum(name.endswith("MMA") for name in loop),
        sum(name in _LOADS for name in loop),
    )


def print_table(head: tuple[str, ...], rows: list[tuple[object, ...]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def main() -> None:
    print(f"ptxas {versions()['ptxas']}\n")
    head = ("kernel", "tile", "stages", "threads", "registers", "shared KB", "instructions", "MMAs", "loads")
    tiles = [tile for family in FAMILIES.values() for tile in family.tiles]
    print_table(head, [_row(tile) for tile in tiles])


if __name__ == "__main__":
    main()

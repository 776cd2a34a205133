"""Reads each tile's registers, shared memory and main loop from its machine code. It needs no GPU."""

import re

from nvfp4._backends.select import BACKENDS
from nvfp4.cuda_kernels.host.families import FAMILIES, gemm_spec
from nvfp4.cuda_kernels.host.specs import Epilogue
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.runtime.compiler import compile_kernel
from nvfp4.cuda_kernels.runtime.toolchain import disassemble, versions
from nvfp4.reference.operations import OPERATIONS

_TARGETS = {"sm80": "sm_80", "sm90": "sm_90a", "sm100": "sm_100a", "sm120": "sm_120a"}
_INSTRUCTION = re.compile(r"\*/\s+(?:@\S+ )?([A-Z]\w*)")
_LOADS = ("LDS", "LDSM", "LDGSTS", "UTCCP")


def main_loop(machine_code: str) -> list[str]:
    """Returns the instructions of the shortest loop around all the MMAs."""
    lines = machine_code.splitlines()
    names = [match[1] if (match := _INSTRUCTION.search(line)) else "" for line in lines]
    products = [i for i, name in enumerate(names) if name.endswith("MMA")]
    loops = [
        slice(lines.index(f"{branch[1]}:"), i + 1)
        for i, line in enumerate(lines)
        if i > products[-1] and (branch := re.search(r"BRA.*`\((\S+)\)", line))
    ]
    around = [names[loop] for loop in loops if loop.start < products[0]]
    return [name for name in min(around, key=len) if name]


def _row(tile: Tile) -> tuple[object, ...]:
    layout = BACKENDS[tile.family].layout
    spec = gemm_spec(
        tile,
        "nvfp4" if layout.block_scaled else "bfloat16",
        Epilogue(OPERATIONS["gate_up_swiglu"], "bfloat16"),
        layout,
    )
    binary = compile_kernel(spec, _TARGETS[tile.family])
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


def main() -> None:
    print(f"ptxas {versions()['ptxas']}\n")
    head = ("kernel", "tile", "stages", "threads", "registers", "shared KB", "instructions", "MMAs", "loads")
    tiles = [tile for family in FAMILIES.values() for tile in family.tiles]
    for row in (head, ["---"] * len(head), *map(_row, tiles)):
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()

"""Each tile's registers, shared memory and main loop, read from its machine code. It needs no GPU."""

import re
import subprocess
import tempfile
from pathlib import Path

from nvfp4._backends.select import BACKENDS
from nvfp4.cuda_kernels.host.specs import Epilogue, Gemm
from nvfp4.cuda_kernels.host.tiles import TILES, Tile
from nvfp4.cuda_kernels.runtime.compiler import compile_kernel
from nvfp4.cuda_kernels.runtime.toolchain import versions

_TARGETS = {"sm80": "sm_80", "sm90": "sm_90a", "sm100": "sm_100a", "sm120": "sm_120a"}
_INSTRUCTION = re.compile(r"\*/\s+(?:@\S+ )?([A-Z]\w*)")
_LOADS = ("LDS", "LDSM", "LDGSTS", "UTCCP")


def disassemble(cubin: bytes) -> str:
    from cuda.pathfinder import find_nvidia_binary_utility

    nvdisasm = find_nvidia_binary_utility("nvdisasm") or "nvdisasm"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([nvdisasm, "--print-code", path], text=True)


def main_loop(machine_code: str) -> list[str]:
    """The instructions of the shortest loop around all the products."""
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
    layout = BACKENDS[tile.kernel].layout
    spec = Gemm(
        tile, "nvfp4" if layout.block_scaled else "bfloat16", Epilogue("gate_up_swiglu", "bfloat16"), layout
    )
    binary = compile_kernel(spec, _TARGETS[tile.kernel])
    loop, (fewer, more) = main_loop(disassemble(binary.cubin)), getattr(tile, "register_split", (None, None))
    return (
        f"`{tile.kernel}`",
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
    for row in (head, ["---"] * len(head), *map(_row, sum(TILES.values(), ()))):
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()

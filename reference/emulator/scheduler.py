"""Runs a grid: one cluster after another, with warps and copies interleaved at random by a seed."""

import itertools
import random
from collections.abc import Sequence

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import GlobalMemory
from nvfp4.reference.emulator.instructions import Operation, look_up
from nvfp4.reference.emulator.machine import Cluster, Launch, Path, Warp
from nvfp4.reference.emulator.parser import Variable, parse

_LONGEST_TURN = 400  # instructions


def _lay_out(variables: list[Variable], start: int = 0) -> tuple[dict[str, int], int]:
    """Each variable's address, and the end of the last."""
    addresses = {}
    for variable in variables:
        addresses[variable.name] = start = -(-start // variable.alignment) * variable.alignment
        start += variable.nbytes
    return addresses, start


def _merge(warp: Warp) -> None:
    """Joins the paths that have come to the same instruction."""
    running: dict[int, Path] = {}
    for path in warp.paths:
        if path.wait is None and running.setdefault(path.pc, path) is not path:
            running[path.pc].lanes = running[path.pc].lanes | path.lanes
    warp.paths = [path for path in warp.paths if path.wait is not None] + list(running.values())


class Kernel:
    """Parsed PTX. An instruction that is not modelled is an error here, even if it would never run."""

    def __init__(self, ptx: str) -> None:
        self._program = parse(ptx)
        self._code = self._program.instructions
        self._operations: list[Operation] = [look_up(instruction) for instruction in self._code]

    def launch(
        self,
        memory: GlobalMemory,
        arguments: Sequence[bytes],
        grid: tuple[int, int, int],
        threads: int,
        *,
        cluster: tuple[int, int, int] = (1, 1, 1),
        shared_bytes: int = 0,
        seed: int = 0,
    ) -> None:
        """`arguments` are the raw bytes of each parameter, and `shared_bytes` is the dynamic part."""
        parameters = self._program.parameters
        if [len(argument) for argument in arguments] != [parameter.nbytes for parameter in parameters]:
            raise EmulationError(f"the kernel takes arguments of {[p.nbytes for p in parameters]} bytes")
        if any(blocks % side for blocks, side in zip(grid, cluster, strict=True)):
            raise EmulationError(f"clusters of {cluster} do not divide a grid of {grid}")
        buffers = [memory.upload(np.frombuffer(argument, np.uint8)) for argument in arguments]
        symbols, static_bytes = _lay_out(sorted(self._program.shared, key=lambda array: array.nbytes == 0))
        symbols |= {
            parameter.name: buffer.pointer for parameter, buffer in zip(parameters, buffers, strict=True)
        }
        launch, rng = Launch(memory, symbols, grid, threads, static_bytes + shared_bytes), random.Random(seed)

        corners = list(itertools.product(*map(range, (0, 0, 0), grid, cluster)))
        rng.shuffle(corners)
        with np.errstate(all="ignore"):
            for x, y, z in corners:
                positions = [(x + i, y + j, z + k) for k, j, i in np.ndindex(cluster[::-1])]
                self._run_cluster(Cluster(launch, positions), rng)

    def _run_cluster(self, cluster: Cluster, rng: random.Random) -> None:
        while warps := [warp for warp in cluster.warps if warp.paths]:
            rng.shuffle(warps)
            copy_first = cluster.in_flight and rng.random() < 0.3
            if not copy_first and any(self._take_turn(warp, rng.randint(1, _LONGEST_TURN)) for warp in warps):
                continue
            if not cluster.in_flight:
                raise EmulationError("deadlock:\n" + "\n".join(sorted(map(self._describe, warps))))
            cluster.in_flight.pop(rng.randrange(len(cluster.in_flight)))[1]()

    def _describe(self, warp: Warp) -> str:
        waits = [
            f"{path.wait.reason} at {self._code[path.pc - 1]}"
            if path.wait
            else f"its other lanes at {self._code[path.pc]}"
            for path in warp.paths
        ]
        return f"  {warp} waits for {' and '.join(waits)}"

    def _next_path(self, warp: Warp) -> Path | None:
        """The earliest in the program that can run, which lets diverged lanes catch up and rejoin."""
        for path in warp.paths:
            if path.wait is not None and path.wait.ready():
                path.wait.then()
                path.wait = None
        if len(warp.paths) == 1:
            return None if warp.paths[0].wait else warp.paths[0]
        _merge(warp)
        alone = len(warp.paths) == 1
        free = [p for p in warp.paths if p.wait is None and (alone or not self._operations[p.pc].convergent)]
        return min(free, key=lambda path: path.pc, default=None)

    def _take_turn(self, warp: Warp, instructions: int) -> bool:
        """Whether the warp got anywhere."""
        for done in range(instructions):
            path = self._next_path(warp)
            if path is None:
                return done > 0
            instruction = self._code[path.pc]
            try:
                self._step(warp, path)
            except EmulationError as error:
                raise EmulationError(f"{error} ({warp}, {instruction})") from None
        return True

    def _step(self, warp: Warp, path: Path) -> None:
        instruction, operation, lanes = self._code[path.pc], self._operations[path.pc], path.lanes
        path.pc += 1
        if instruction.guard is not None:
            lanes = lanes & (warp.bits(instruction.guard, 1) ^ instruction.negated)
            if not lanes.any():
                return
        warp.active, warp.whole = lanes, len(warp.paths) == 1 and lanes is path.lanes
        outcome = operation.run(warp, *instruction.operands)
        if outcome is None:
            return
        if lanes is not path.lanes and (rest := path.lanes & ~lanes).any():
            warp.paths.append(Path(path.pc, rest))
            path.lanes = lanes
        if not isinstance(outcome, int):
            path.wait = outcome
        elif outcome >= 0:
            path.pc = outcome
        else:
            self._exit(warp, path)

    def _exit(self, warp: Warp, path: Path) -> None:
        warp.paths = [other for other in warp.paths if other is not path]
        if warp.block.exited and any(block is warp.block for block, _ in warp.block.cluster.in_flight):
            raise EmulationError("the block exits while a copy into it is in flight")

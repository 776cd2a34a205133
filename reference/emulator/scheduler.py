"""Runs a cluster, with its warps and their asynchronous operations interleaved at random."""

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions import Operation
from nvfp4.reference.emulator.machine import LANES, Cluster, Path, Warp
from nvfp4.reference.emulator.parser import Instruction
from nvfp4.reference.emulator.uninitialised import run_traced

_LONGEST_TURN = 400  # the most instructions that a warp runs before another gets a turn


def _merge(warp: Warp) -> None:
    """Joins the paths that have come to the same instruction."""
    waiting: list[Path] = []
    running: dict[int, Path] = {}
    for path in warp.paths:
        if path.wait is not None:
            waiting.append(path)
        elif (first := running.setdefault(path.pc, path)) is not path:
            first.lanes = first.lanes | path.lanes
    warp.paths = [*waiting, *running.values()]


def _complete_one(cluster: Cluster) -> None:
    signals = cluster.in_flight
    index = cluster.launch.rng.randrange(len(signals))
    if (queue := signals[index].queue) is not None:
        index = next(i for i, signal in enumerate(signals) if signal.queue is queue)
    signals.pop(index).complete()


class Scheduler:
    def __init__(self, code: list[Instruction], operations: list[Operation]) -> None:
        self._code, self._operations = code, operations

    def run(self, cluster: Cluster) -> None:
        rng = cluster.launch.rng
        haste = rng.choice((0.1, 0.3, 0.7))  # the chance that a signal completes before a warp's turn
        while warps := [warp for warp in cluster.warps if warp.paths]:
            rng.shuffle(warps)
            signal_first = cluster.in_flight and rng.random() < haste
            if not signal_first and any(
                self._take_turn(warp, rng.randint(1, _LONGEST_TURN)) for warp in warps
            ):
                continue
            if not cluster.in_flight:
                raise EmulationError("deadlock:\n" + "\n".join(sorted(map(self._describe, warps))))
            _complete_one(cluster)

    def _describe(self, warp: Warp) -> str:
        waits = [
            f"{path.wait.reason()} at {self._code[path.pc - 1]}"
            if path.wait
            else f"its other lanes at {self._code[path.pc]}"
            for path in warp.paths
        ]
        return f"  {warp} waits for {' and '.join(waits)}"

    def _may_run_apart(self, warp: Warp, path: Path) -> bool:
        operation = self._operations[path.pc]
        if not operation.members:
            return not operation.convergent
        members = int(warp.bits(self._code[path.pc].operands[-1], 32)[path.lanes][0])
        return not ((members >> LANES & 1).astype(bool) & warp.living & ~path.lanes).any()

    def _next_path(self, warp: Warp) -> Path | None:
        """Returns the runnable path that is earliest in the program, so that diverged lanes can rejoin."""
        for path in warp.paths:
            if path.wait is not None:
                warp.instruction = self._code[path.pc - 1]
                if path.wait.ready():
                    path.wait.then()
                    path.wait = None
        if len(warp.paths) == 1:
            return None if warp.paths[0].wait else warp.paths[0]
        _merge(warp)
        alone = len(warp.paths) == 1
        free = [p for p in warp.paths if p.wait is None and (alone or self._may_run_apart(warp, p))]
        return min(free, key=lambda path: path.pc, default=None)

    def _take_turn(self, warp: Warp, instructions: int) -> bool:
        """Runs up to this many of the warp's instructions, and returns whether it ran any."""
        try:
            for done in range(instructions):
                paths = warp.paths
                path = paths[0] if len(paths) == 1 and paths[0].wait is None else self._next_path(warp)
                if path is None:
                    return done > 0
                self._step(warp, path)
        except EmulationError as error:
            raise EmulationError(f"{error} ({warp}, {warp.instruction})") from None
        return True

    def _step(self, warp: Warp, path: Path) -> None:
        instruction, operation, lanes = self._code[path.pc], self._operations[path.pc], path.lanes
        warp.instruction, warp.active = instruction, lanes
        path.pc += 1
        if instruction.guard is not None:
            warp.require_defined(instruction.guard, "decides a branch")
            guard = warp.bits(instruction.guard, 1)
            chosen = lanes & (~guard if instruction.negated else guard)
            if not (count := np.count_nonzero(chosen)):
                return
            if count != np.count_nonzero(lanes):
                warp.active = lanes = chosen
        warp.whole = len(warp.paths) == 1 and lanes is path.lanes
        if warp.undefined:
            outcome = run_traced(warp, instruction, operation)
        else:
            outcome = operation.run(warp, *instruction.operands)
        if outcome is None:
            return
        if lanes is not path.lanes:
            warp.paths.append(Path(path.pc, path.lanes & ~lanes))
            path.lanes = lanes
        if not isinstance(outcome, int):
            path.wait = outcome
        elif outcome >= 0:
            path.pc = outcome
        else:
            warp.paths = [other for other in warp.paths if other is not path]
            if warp.cta.exited:
                warp.cta.check_exit()

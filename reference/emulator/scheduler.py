"""Runs some clusters, with their warps and their asynchronous operations interleaved at random.

Warps that stand at the same instruction take their turn together, so that they can run as a gang. All the
clusters draw the same random choices, which keeps their warps in step.
"""

import random
from operator import attrgetter

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.gangs import Gang, Stretch, find_stretches
from nvfp4.reference.emulator.instructions import Operation
from nvfp4.reference.emulator.machine import Cluster, Path, Warp
from nvfp4.reference.emulator.program import Instruction
from nvfp4.reference.emulator.registers import LANES
from nvfp4.reference.emulator.source_lines import quoted
from nvfp4.reference.emulator.uninitialised import run_traced

_LONGEST_TURN = 400  # the most steps that warps take before others get a turn
_DRIFT = 1 / 16  # the chance that a warp leaves the others of its cluster behind
_MOST_TIME_OUTS = 100  # Waits that time out this often, while no mbarrier changes phase, are a deadlock.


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
    index = cluster.rng.randrange(len(signals))
    if (queue := signals[index].queue) is not None:
        index = next(i for i, signal in enumerate(signals) if signal.queue is queue)
    signals.pop(index).complete()


class Scheduler:
    def __init__(self, code: list[Instruction], operations: list[Operation]) -> None:
        self._code, self._operations = code, operations
        self._stretches = dict(find_stretches(code, operations))

    def run(self, clusters: list[Cluster], rng: random.Random) -> None:
        haste = rng.choice((0.1, 0.3, 0.7))  # the chance that a signal completes before the next turn
        while warps := [warp for cluster in clusters for warp in cluster.warps if warp.paths]:
            signalled = [cluster for cluster in clusters if cluster.in_flight]
            if not (signalled and rng.random() < haste) and (team := self._choose(warps, rng)):
                self._take_turn(team, rng.randint(1, _LONGEST_TURN))
            elif signalled:
                for cluster in signalled:
                    _complete_one(cluster)
            else:
                self._end_stall(warps)

    def _is_heeded(self, pc: int) -> bool:
        """Returns whether the result of the instruction before `pc` may be read."""
        results = self._code[pc - 1].result_names
        for line in self._code[pc:]:
            if results & line.reads or line.opcode.startswith("br"):
                return True
            if results & line.result_names and line.guard is None:
                break
        return False

    def _end_stall(self, warps: list[Warp]) -> None:
        """Lets `try_wait` return false, which it does only now that nothing else can happen."""
        stuck = warps[0].cta.cluster
        stuck.time_outs += 1
        paths = [path for warp in warps for path in warp.paths]
        limited = [path for path in paths if path.wait and path.wait.time_out and self._is_heeded(path.pc)]
        if stuck.time_outs > _MOST_TIME_OUTS or not limited:
            waits = sorted(self._describe(warp) for warp in stuck.warps if warp.paths)
            raise EmulationError("deadlock:\n" + "\n".join(waits))
        for path in limited:
            assert path.wait and path.wait.time_out
            path.wait.time_out()
            path.wait = None

    def _describe(self, warp: Warp) -> str:
        waits = [
            f"{path.wait.reason()} at {self._code[path.pc - 1]}"
            if path.wait
            else f"its other lanes at {self._code[path.pc]}"
            for path in warp.paths
        ]
        return f"  {warp} waits for {' and '.join(waits)}"

    def _choose(self, warps: list[Warp], rng: random.Random) -> list[Warp]:
        """Returns a random warp that can run, with the others at its instruction, in a random order."""
        order = list(range(len(warps[0].cta.cluster.warps)))
        rng.shuffle(order)
        warps = sorted(warps, key=lambda warp: order[warp.agent])
        for index, leader in enumerate(warps):
            if (path := self._next_path(leader)) is not None:
                pc, drifts = path.pc, rng.random() < _DRIFT
                return [
                    warp
                    for warp in warps[index:]
                    if not (drifts and warp.agent != leader.agent)
                    and pc in map(attrgetter("pc"), warp.paths)
                    and self._next_path(warp)
                ]
        return []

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
                try:
                    if path.wait.ready():
                        path.wait.then()
                        path.wait = None
                except EmulationError as error:
                    raise EmulationError(warp.locate(error) + quoted(warp.instruction.source)) from None
        if len(warp.paths) == 1:
            return None if warp.paths[0].wait else warp.paths[0]
        _merge(warp)
        alone = len(warp.paths) == 1
        free = [p for p in warp.paths if p.wait is None and (alone or self._may_run_apart(warp, p))]
        return min(free, key=attrgetter("pc"), default=None)

    def _take_turn(self, team: list[Warp], steps: int) -> None:
        """Runs warps until each waits. Those earliest in the program go first, so that the team rejoins."""
        for _ in range(steps):
            runnable = [
                (warp, path)
                for warp in team
                if (path := warp.paths[0] if len(warp.paths) == 1 else self._next_path(warp))
                and not path.wait
            ]
            if not runnable:
                return
            team = [warp for warp, _ in runnable]
            pc = min(path.pc for _, path in runnable)
            earliest = [(warp, path) for warp, path in runnable if path.pc == pc]
            if pc in self._stretches:
                earliest = self._run_gang(self._stretches[pc], earliest)
            for warp, path in earliest:
                try:
                    self._step(warp, path)
                except EmulationError as error:
                    raise EmulationError(warp.locate(error) + quoted(warp.instruction.source)) from None

    def _run_gang(self, stretch: Stretch, members: list[tuple[Warp, Path]]) -> list[tuple[Warp, Path]]:
        """Takes warps through a stretch together, and returns those that must step through it alone."""
        gang: list[tuple[Warp, Path]] = []
        alone: list[tuple[Warp, Path]] = []
        for warp, path in members:
            warp.active, warp.whole = path.lanes, len(warp.paths) == 1
            fits = (
                (warp.whole or not stretch.convergent)
                and (not warp.undefined or stretch.touched.isdisjoint(warp.undefined))
                and (not gang or warp.in_flight == gang[0][0].in_flight)
            )
            (gang if fits else alone).append((warp, path))
        if not gang or not Gang([warp for warp, _ in gang]).run(stretch):
            return members
        for _, path in gang:
            path.pc += len(stretch.steps)
        return alone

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
                warp.cta.check_exit(warp)

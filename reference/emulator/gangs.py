"""Runs many warps as one through the instructions that touch only registers.

A NumPy operation on a thousand lanes costs little more than one on 32, and no other warp can tell when such
instructions ran.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions import Operation
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.program import Instruction, Register
from nvfp4.reference.emulator.registers import Lanes


class Stretch(NamedTuple):
    """Consecutive instructions that touch only registers. A branch can enter only at the first."""

    steps: list[tuple[Instruction, Operation]]
    touched: frozenset[str]  # the registers that it reads or writes
    kept: frozenset[str]  # the registers that it writes and that may be read after it
    convergent: bool  # whether it needs all of a warp's living lanes


def _stretch(steps: list[tuple[Instruction, Operation]], read_elsewhere: set[str]) -> Stretch:
    read, overwritten, written = set[str](), set[str](), set[str]()
    for line, _ in steps:
        read |= line.reads - overwritten  # A loop may bring a value that is written later back here.
        written |= line.result_names
        if line.guard is None:
            overwritten |= line.result_names
    convergent = any(operation.convergent or operation.members for _, operation in steps)
    return Stretch(steps, frozenset(read | written), frozenset(written & (read | read_elsewhere)), convergent)


def find_stretches(code: list[Instruction], operations: list[Operation]) -> Iterator[tuple[int, Stretch]]:
    """Yields each stretch of a kernel, after the index of its first instruction."""
    labels = {line.operands[0] for line in code if line.opcode.startswith("bra")}
    labels |= {label for line in code if line.opcode.startswith("brx") for label in line.operands[1]}
    starts: list[int | None] = []  # For each instruction this holds the start of its stretch.
    readers: dict[str, set[int | None]] = defaultdict(set)
    for pc, (line, operation) in enumerate(zip(code, operations, strict=True)):
        # A guard could leave some warps of a gang with no lanes for an exchange between lanes.
        if not operation.registers_only or (line.guard and (operation.convergent or operation.members)):
            starts.append(None)
        else:
            starts.append(pc if pc == 0 or pc in labels or starts[-1] is None else starts[-1])
        for name in line.reads if starts[-1] is not None else line.reads | line.result_names:
            readers[name].add(starts[-1])
    for start, members in groupby(zip(starts, code, operations, strict=True), lambda entry: entry[0]):
        if start is not None:
            steps = [(line, operation) for _, line, operation in members]
            results = (name for line, _ in steps for name in line.result_names)
            yield start, _stretch(steps, {name for name in results if readers[name] - {start}})


class Gang(Lanes):
    """Several warps, whose registers are joined when they are first read."""

    def __init__(self, warps: list[Warp]) -> None:
        first = warps[0]
        super().__init__(np.concatenate([warp.active for warp in warps]), first.target, first.constants)
        self._warps = warps
        self.in_flight = dict(first.in_flight)

    def symbol(self, name: str) -> Any:
        if name in (symbols := self._warps[0].launch.symbols):
            return symbols[name]
        if name == "%laneid":
            return np.arange(self.size) % 32
        return np.concatenate([warp.bits(name, 64) for warp in self._warps])

    def unwritten(self, register: Register) -> np.ndarray:
        try:
            rows = [warp.registers[register.name] for warp in self._warps]
        except KeyError:
            rows = [warp.latest(register) for warp in self._warps]
        value = self.registers[register.name] = np.concatenate(rows)
        return value

    @property
    def living(self) -> np.ndarray:
        return self.active

    def run(self, stretch: Stretch) -> bool:
        """Runs a stretch. After a fault it changes nothing and returns false, so each warp can try alone."""
        lanes, whole = self.active, all(warp.whole for warp in self._warps)
        try:
            for line, operation in stretch.steps:
                if line.guard is None:
                    self.active, self.whole = lanes, whole or stretch.kept.isdisjoint(line.result_names)
                else:
                    self.active, self.whole = lanes & (self.bits(line.guard, 1) != line.negated), False
                operation.run(self, *line.operands)
        except EmulationError:
            return False
        self._write_back(stretch.kept)
        return True

    def _write_back(self, names: frozenset[str]) -> None:
        for name in names:
            for warp, row in zip(self._warps, self.registers[name].reshape(-1, 32), strict=False):
                warp.registers[name] = row
        for warp in self._warps:
            warp.in_flight = dict(self.in_flight)
            warp.unfenced |= names.difference(self.in_flight)

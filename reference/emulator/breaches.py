"""Collects the breaches of the ISA that cards tolerate, so that each kind is reported once."""

import re
import warnings

from nvfp4.reference.emulator.errors import EmulationError, EmulationWarning
from nvfp4.reference.emulator.program import Instruction

_MOST_LINES = 8
_DETAILS = re.compile(
    r"\d+|\b(reads?|writes|overwritten|freed|ld|st)\b"
)  # Breaches of one kind differ only in these.


class Breaches:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._kinds: dict[str, dict[int, str]] = {}  # For each kind this has a report by line of PTX.

    def add(self, problem: str, warp: object, instruction: Instruction) -> None:
        if self.strict:
            raise EmulationError(problem)
        reports = self._kinds.setdefault(_DETAILS.sub("", problem), {})
        if instruction.line not in reports:
            reports[instruction.line] = f"{problem} ({warp}, {instruction})"

    def warn(self, stacklevel: int) -> None:
        for reports in self._kinds.values():
            first, *others = sorted(reports)
            message = reports[first]
            if others:
                listed = ", ".join(map(str, others[:_MOST_LINES])) + ", ..." * (len(others) > _MOST_LINES)
                message += f"; likewise at line{'s' * (len(others) > 1)} {listed}"
            warnings.warn(message, EmulationWarning, stacklevel + 1)

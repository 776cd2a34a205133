"""Maps an opcode, with every one of its modifiers, to the function that runs it."""

import re
from collections.abc import Callable
from enum import Enum, auto
from functools import cache, partial
from typing import Any, NamedTuple

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.parser import Instruction
from nvfp4.reference.emulator.targets import Requirement, Target

# `handler(warp, *operands, **named groups of the pattern)` returns None, a Wait, an instruction to go to,
# or EXIT.
Handler = Callable[..., Any]
EXIT = -1


class Flow(Enum):
    """How far uninitialised bits in an instruction's sources spread in its results.

    BITS, HALVES and WORDS run the handler several times, so it must touch only registers.
    """

    LANE = auto()  # all of that lane's results
    WARP = auto()  # those of every lane
    BITS = auto()  # just the bits that they change
    HALVES = auto()  # each half of a packed pair that they change
    WORDS = auto()  # each register of each lane that they change
    OWN = auto()  # the handler passes them on itself


class Operation(NamedTuple):
    run: Handler
    convergent: bool  # waits until all the warp's remaining lanes have come
    members: bool  # waits for the lanes in the mask that is its last operand
    flow: Flow
    needs: Requirement | None
    approximate: bool  # the ISA leaves its bits open


_PATTERNS: list[tuple[re.Pattern[str], Operation]] = []


def instruction(
    pattern: str,
    *,
    convergent: bool = False,
    members: bool = False,
    flow: Flow = Flow.LANE,
    needs: Requirement | None = None,
    approximate: bool = False,
) -> Callable[[Handler], Handler]:
    """In `pattern` a dot is a dot, and `<name=a|b>` is a named group."""
    regex = re.sub(r"<(\w+)=([^>]*)>", r"(?P<\1>\2)", pattern.replace(".", r"\."))

    def register(handler: Handler) -> Handler:
        _PATTERNS.append(
            (re.compile(regex), Operation(handler, convergent, members, flow, needs, approximate))
        )
        return handler

    return register


@cache
def _find(opcode: str) -> Operation | None:
    for pattern, operation in _PATTERNS:
        if match := pattern.fullmatch(opcode):
            return operation._replace(run=partial(operation.run, **match.groupdict()))
    return None


def look_up(instruction: Instruction, target: Target, approximate: bool) -> Operation:
    operation = _find(instruction.opcode)
    if operation is None:
        raise EmulationError(f"{instruction.opcode} is not modelled ({instruction})")
    if operation.approximate and not approximate:
        raise EmulationError(
            f"{instruction.opcode} is not modelled ({instruction}): the ISA leaves its bits open"
        )
    if operation.needs and not operation.needs(target):
        raise EmulationError(f"{target} does not have {instruction.opcode} ({instruction})")
    return operation

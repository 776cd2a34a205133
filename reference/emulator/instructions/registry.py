"""Maps an opcode, with every one of its modifiers, to the function that runs it."""

import re
from collections.abc import Callable
from enum import Enum, auto
from functools import cache, partial
from typing import Any, NamedTuple

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.parser import Instruction
from nvfp4.reference.emulator.registers import Lanes
from nvfp4.reference.emulator.targets import Requirement, Target

# A handler takes the warp, the operands, and its pattern's captures as keywords. It returns None, a Wait, the
# index of an instruction to jump to, or EXIT. One that takes `lanes: Lanes` in place of the warp can reach
# nothing but registers, and so may be given many warps at once.
Handler = Callable[..., Any]
EXIT = -1


class Flow(Enum):
    """How far uninitialised bits in an instruction's sources spread in its results.

    BITS, HALVES and WORDS run the handler several times, so it must touch only registers.
    """

    LANE = auto()  # to all the results of that lane
    WARP = auto()  # to all the results of every lane
    BITS = auto()  # to just the bits that they change
    HALVES = auto()  # to each half of a packed pair that they change
    WORDS = auto()  # to each register of each lane that they change
    OWN = auto()  # as the handler itself passes them on


class Operation(NamedTuple):
    run: Handler
    registers_only: bool
    convergent: bool  # whether it waits for all the warp's living lanes
    members: bool  # whether it waits for the lanes in the mask that is its last operand
    flow: Flow
    needs: Requirement | None  # which targets have it, or None for all
    approximate: bool  # whether the ISA leaves its result's bits open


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
    """Returns a decorator that registers a handler for the opcodes that match `pattern`.

    The pattern is a regular expression in which a dot is literal, and `<name=a|b>` captures the handler's
    keyword argument `name`. `Operation` describes the other parameters.
    """
    regex = re.sub(r"<(\w+)=([^>]*)>", r"(?P<\1>\2)", pattern.replace(".", r"\."))

    def register(handler: Handler) -> Handler:
        registers_only = handler.__annotations__.get("lanes") is Lanes
        operation = Operation(handler, registers_only, convergent, members, flow, needs, approximate)
        _PATTERNS.append((re.compile(regex), operation))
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

"""Maps an opcode, with every one of its modifiers, to the function that runs it."""

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cache, partial
from typing import Any, NamedTuple

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.program import Instruction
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
    modelled: Requirement | None  # for which of those the handler is right, or None for all
    approximate: bool  # whether the ISA leaves its result's bits open


_PATTERNS: list[tuple[re.Pattern[str], Operation]] = []
_ATOM = re.compile(
    r"\(\?P<\w+>|\(\?:|(\(\?P=\w+\)|\[[^]]*\]|\\.|[^()|?*+])"
)  # captures one character's match
# The position of a type, a state space or a layout among its own kind says which operand it describes.
_ORDERED = re.compile(r"([busf]\d\w*|[bt]f\d\w*|u?e\dm\d\w*|pred)|(global|shared.*)|(row|col)")


def instruction(
    pattern: str,
    *,
    convergent: bool = False,
    members: bool = False,
    flow: Flow = Flow.LANE,
    needs: Requirement | None = None,
    modelled: Requirement | None = None,
    approximate: bool = False,
) -> Callable[[Handler], Handler]:
    """Returns a decorator that registers a handler for the opcodes that match `pattern`.

    The pattern is a regular expression in which a dot is literal, and `<name=a|b>` captures the handler's
    keyword argument `name`. It gives the modifiers in one order, but matches them in any, as ptxas does.
    `Operation` describes the other parameters.
    """
    regex = re.sub(r"<(\w+)=([^>]*)>", r"(?P<\1>\2)", pattern.replace(".", r"\."))

    def register(handler: Handler) -> Handler:
        registers_only = handler.__annotations__.get("lanes") is Lanes
        operation = Operation(
            handler, registers_only, convergent, members, flow, needs, modelled, approximate
        )
        _PATTERNS.append((re.compile(regex), operation))
        return handler

    return register


@cache
def _beginnings(pattern: re.Pattern[str]) -> re.Pattern[str]:
    """Returns a pattern that matches every beginning of what `pattern` matches."""
    return re.compile(_ATOM.sub(lambda atom: f"(?:{atom[1]}|$)" if atom[1] else atom[0], pattern.pattern))


def _spellings(start: str, modifiers: list[str], beginnings: re.Pattern[str]) -> Iterator[str]:
    """Yields the orders of an opcode's modifiers that keep its meaning, and that a pattern might match."""
    if not beginnings.fullmatch(start):
        return
    if not modifiers:
        yield start
    passed = set()
    for index, modifier in enumerate(modifiers):
        kind = found.lastindex if (found := _ORDERED.fullmatch(modifier)) else modifier
        if kind not in passed:
            passed.add(kind)
            yield from _spellings(
                f"{start}.{modifier}", modifiers[:index] + modifiers[index + 1 :], beginnings
            )


def _candidates(opcode: str) -> Iterator[tuple[re.Match[str] | None, Operation]]:
    for pattern, operation in _PATTERNS:
        yield pattern.fullmatch(opcode), operation
    name, *modifiers = opcode.split(".")
    for pattern, operation in _PATTERNS:
        for spelling in _spellings(name, modifiers, _beginnings(pattern)):
            yield pattern.fullmatch(spelling), operation


@cache
def _find(opcode: str) -> Operation | None:
    for match, operation in _candidates(opcode):
        if match:
            return operation._replace(run=partial(operation.run, **match.groupdict()))
    return None


def look_up(code: list[Instruction], target: Target, approximate: bool) -> list[Operation]:
    """Returns each instruction's operation, or raises one error that names all the opcodes that have none."""
    operations = []
    problems: dict[str, Instruction] = {}
    for line in code:
        operation = _find(line.opcode)
        if operation is None:
            problems.setdefault(f"{line.opcode} is not modelled ({{}})", line)
        elif operation.modelled and not operation.modelled(target):
            problems.setdefault(f"{line.opcode} is not modelled for {target} ({{}})", line)
        elif operation.approximate and not approximate:
            problems.setdefault(f"{line.opcode} is not modelled ({{}}): the ISA leaves its bits open", line)
        elif operation.needs and not operation.needs(target):
            problems.setdefault(f"{target} does not have {line.opcode} ({{}})", line)
        else:
            operations.append(operation)
    if problems:
        raise EmulationError("\n".join(problem.format(line) for problem, line in problems.items()))
    return operations

"""Maps an opcode, with every one of its modifiers, to the function that runs it."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.parser import Instruction

# `handler(warp, *operands, **named groups of the pattern)` returns None, a Wait, an instruction to go to,
# or EXIT.
Handler = Callable[..., Any]
EXIT = -1


class Operation(NamedTuple):
    run: Handler
    convergent: bool  # waits until all the warp's remaining lanes have come


_PATTERNS: list[tuple[re.Pattern[str], Operation]] = []


def instruction(pattern: str, *, convergent: bool = False) -> Callable[[Handler], Handler]:
    """In `pattern` a dot is a dot, and `<name=a|b>` is a named group."""
    regex = re.sub(r"<(\w+)=([^>]*)>", r"(?P<\1>\2)", pattern.replace(".", r"\."))

    def register(handler: Handler) -> Handler:
        _PATTERNS.append((re.compile(regex), Operation(handler, convergent)))
        return handler

    return register


@cache
def _find(opcode: str) -> Operation | None:
    for pattern, operation in _PATTERNS:
        if match := pattern.fullmatch(opcode):
            return operation._replace(run=partial(operation.run, **match.groupdict()))
    return None


def look_up(instruction: Instruction) -> Operation:
    operation = _find(instruction.opcode)
    if operation is None:
        raise EmulationError(f"{instruction.opcode} is not modelled ({instruction})")
    return operation

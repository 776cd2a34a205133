"""Defines what the runtime knows of a kernel without importing it."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, get_type_hints

# A kernel takes one NamedTuple of these, whose last field may be another. Each carries its `struct` code.
Pointer = Annotated[int, "Q"]
U64 = Annotated[int, "Q"]
U32 = Annotated[int, "I"]
F32 = Annotated[Any, "f"]
TENSOR_MAP_CODE = "128s"
TensorMap = Annotated[Any, TENSOR_MAP_CODE]  # It is bytes on the host, and their address in the kernel.


def field_types(arguments: type) -> list[Any]:
    """Returns a `struct` code for each field, or the class of a nested record."""
    hints = get_type_hints(arguments, include_extras=True).values()
    return [hint if isinstance(hint, type) else hint.__metadata__[0] for hint in hints]


def field_codes(arguments: type) -> list[str]:
    *codes, last = field_types(arguments)
    return [*codes, last] if isinstance(last, str) else codes + field_codes(last)


def field_values(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return arguments[:-1] + field_values(arguments[-1]) if isinstance(arguments[-1], tuple) else arguments


class KernelSpec(ABC):
    """A frozen record of all that is fixed when a kernel is compiled. Its repr is part of the cache key."""

    @property
    @abstractmethod
    def builder(self) -> str:
        """The "module:function" for which `function(spec, target)` returns the kernel's Python function."""

    @property
    @abstractmethod
    def arguments(self) -> type: ...

    @property
    @abstractmethod
    def name(self) -> str:
        """The kernel's name, which profilers show."""

    @property
    def threads(self) -> int:
        return 256

    @property
    def ctas_per_sm(self) -> int:
        """How many CTAs must fit on one SM, which caps a thread's registers."""
        return 1

    @property
    def shared_bytes(self) -> int:
        return 0

"""What the runtime knows of a kernel without importing it."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, get_type_hints

# A kernel takes one NamedTuple of these. Each carries its `struct` code.
Pointer = Annotated[int, "Q"]
U64 = Annotated[int, "Q"]
U32 = Annotated[int, "I"]
F32 = Annotated[Any, "f"]
TENSOR_MAP_CODE = "128s"
TensorMap = Annotated[Any, TENSOR_MAP_CODE]  # bytes on the host; in the kernel, the address of a copy


def field_codes(arguments: type) -> list[str]:
    return [hint.__metadata__[0] for hint in get_type_hints(arguments, include_extras=True).values()]


class KernelSpec(ABC):
    """A frozen record of all that is fixed when a kernel is compiled. Its repr is part of the cache key."""

    builder: ClassVar[str]  # "module:function"; function(spec, target) returns the kernel's Python function
    arguments: ClassVar[type]

    @property
    @abstractmethod
    def name(self) -> str:
        """What profilers show."""

    @property
    def threads(self) -> int:
        return 256

    @property
    def blocks_per_sm(self) -> int:
        """How many must fit, which caps registers."""
        return 1

    @property
    def shared_bytes(self) -> int:
        return 0

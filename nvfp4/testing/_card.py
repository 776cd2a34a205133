"""An emulated card, as a compiler's launcher sees it."""

from typing import Any, NamedTuple

from nvfp4.cuda_kernels.runtime.emulated import CARDS
from nvfp4.cuda_kernels.runtime.toolchain import capability
from nvfp4.reference.emulator import launch

_SHARED_BYTES = {80: 166912, 89: 101376, 120: 101376, 121: 101376}
_MOST_SHARED_BYTES = 232448


class Card(NamedTuple):
    target: str
    strict: bool
    seed: int

    @classmethod
    def named(cls, name: str, strict: bool, seed: int) -> "Card":
        for target in CARDS:
            if name in (target, target.removesuffix("a")):
                return cls(target, strict, seed)
        names = ", ".join(target.removesuffix("a") for target in CARDS)
        raise ValueError(f"card={name!r} is not one that is emulated; use one of {names}")

    @property
    def number(self) -> int:
        major, minor, *_ = capability(self.target)
        return 10 * major + minor

    @property
    def sms(self) -> int:
        return CARDS[self.target][1]

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a CTA may have."""
        return _SHARED_BYTES.get(self.number, _MOST_SHARED_BYTES)

    def launch(self, ptx: str, arguments: list[Any], *, shared_bytes: int, **shapes: Any) -> None:
        if shared_bytes > self.shared_bytes:
            raise ValueError(
                f"the launch needs {shared_bytes} bytes of shared memory, but {self.target} gives a CTA"
                f" at most {self.shared_bytes}"
            )
        launch(ptx, arguments, shared_bytes=shared_bytes, seed=self.seed, strict=self.strict, **shapes)

"""Defines the faults that a checkpoint can have. The reader raises them, and the audit lists them."""

import re

_EXPERT = re.compile(r"(?:^|\.)experts\.(\d+)\.")


class Fault(ValueError):
    """Something that is wrong with a checkpoint, with the file, layer and expert where it was found.

    `kind` is one of the words listed in docs/checkpoints.md, which scripts depend on.
    """

    def __init__(
        self,
        kind: str,
        detail: str,
        file: object = None,
        layer: str | None = None,
        expert: int | None = None,
    ) -> None:
        super().__init__(kind, detail, file, layer, expert)
        if expert is None and (numbered := _EXPERT.search(layer or "")):
            expert = int(numbered[1])
        self.kind, self.detail, self.layer, self.expert = kind, detail, layer, expert
        self.file = None if file is None else str(file)

    def __str__(self) -> str:
        place = self.layer if self.expert is None else f"{self.layer}, expert {self.expert}"
        return ": ".join(part for part in (self.file, place, self.detail) if part)


class Lost(Fault):
    """The fault of a tensor that cannot be read because its file is missing, damaged or truncated."""


def unsupported(what: str, file: object, layer: str | None = None) -> Fault:
    return Fault(
        "unsupported",
        f"{what} is not supported; use a float model, or a plain NVFP4, MXFP4 or NF4 export of it",
        file,
        layer,
    )

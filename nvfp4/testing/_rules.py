"""Defines the lists that the conformance cases are registered in."""

from collections.abc import Callable
from typing import NamedTuple

from nvfp4.testing._trial import Declaration, Trial

Body = Callable[[Trial], None]


class Rule(NamedTuple):
    """A case's function, the features that a kernel must support for it, and any further condition."""

    body: Body  # Its name is the case's, and its docstring is shown on failure.
    needs: tuple[str, ...]
    when: Callable[[Declaration], bool]

    def applies(self, declared: Declaration) -> bool:
        return declared.supports.issuperset(self.needs) and self.when(declared)


class Rules(list[Rule]):
    def add(
        self, *needs: str, when: Callable[[Declaration], bool] = lambda _: True
    ) -> Callable[[Body], Body]:
        """Decorates a case, which runs if the kernel supports all that it needs."""

        def enter(body: Body) -> Body:
            self.append(Rule(body, needs, when))
            return body

        return enter

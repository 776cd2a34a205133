"""Says what calibration learns about a projection's inputs, and what follows from that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.encoders import ENCODERS
from nvfp4.reference.quantization import Request, global_from_amax

ENOUGH_TOKENS = 256


class Inputs(NamedTuple):
    """The inputs X that one matrix was given. The default is for a matrix that was never reached.

    Attributes:
        enough: whether there were `ENOUGH_TOKENS`, not all of them zero.
        amax: the largest |X|. If there were not enough, it is the largest that any expert beside it had.
        hessian: X.T @ X, if that was asked for.
    """

    enough: bool = False
    amax: float = 0.0
    hessian: Any = None

    def options(self, method: str) -> dict[str, Any]:
        """Returns the options with which `quantize` applies a method, or its fallback."""
        if method == "hessian" and self.enough:
            return {"method": method, "hessian": self.hessian}
        return {"method": "search" if method == "hessian" else method}


def input_scale(inputs: Sequence[Inputs], recipe: str) -> np.float32:
    """Returns the global scale, of the recipe's kind, that suits all these inputs. It is 1 for none."""
    request = Request(recipe, "float32", None, None, ENCODERS[recipe].global_kind)
    return global_from_amax(request, np.float32(max(each.amax for each in inputs)))


def shortfalls(name: str, inputs: Sequence[Inputs]) -> list[str]:
    """Returns the name of a layer, or of each of its experts, that did not see enough."""
    return [f"{name}.{e}" if len(inputs) > 1 else name for e, each in enumerate(inputs) if not each.enough]


def fallback_warning(names: Sequence[str], method: str) -> str:
    rounding = "are rounded by 'search', and " if method == "hessian" else ""
    return (
        f"{len(names)} layers or experts saw fewer than {ENOUGH_TOKENS} tokens, so they {rounding}take the "
        "widest input scale of the experts beside them, or else 1; calibrate on more varied text to reach "
        + ", ".join(names)
    )

"""Says which instructions a module's `.target` has."""

from collections.abc import Callable
from typing import NamedTuple


class Target(NamedTuple):
    number: int
    suffix: str  # "a" or "f" unlocks the features of one architecture or family

    def __str__(self) -> str:
        return f"sm_{self.number}{self.suffix}"


Requirement = Callable[[Target], bool]


def since(number: int) -> Requirement:
    return lambda target: target.number >= number


def specific(*numbers: int) -> Requirement:
    return lambda target: target.number in numbers and target.suffix != ""


_DATACENTRE, _DESKTOP = (100, 101, 103, 110), (120, 121)
WGMMA = specific(90)
TCGEN05 = specific(*_DATACENTRE)
FLOAT_REDUX = specific(100, 103)
STOCHASTIC_ROUNDING: Requirement = {Target(100, "a"), Target(103, "a")}.__contains__
SCALED_MMA_SYNC = specific(*_DESKTOP)
FP4_CONVERSIONS = specific(*_DATACENTRE, *_DESKTOP)
BYTE_MATRICES = specific(*_DATACENTRE, *_DESKTOP)
SETMAXNREG = TENSORMAP_REPLACE = specific(90, *_DATACENTRE, *_DESKTOP)

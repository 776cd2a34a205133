"""The registers of some lanes, as one NumPy array for each register."""

from functools import lru_cache
from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.program import Negated, Register
from nvfp4.reference.emulator.targets import Target

LANES = np.arange(32)
UNSIGNED = {1: np.dtype(bool)} | {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}
DTYPES: dict[str, Any] = {"pred": UNSIGNED[1]} | {  # the NumPy dtype of each PTX type
    f"{letter}{bits}": np.dtype(f"{code}{bits // 8}")
    for letter, code in zip("busf", "uuif", strict=True)
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
WIDTHS = {kind: 1 if kind == "pred" else int(kind[1:]) for kind in DTYPES}
_POISON = 0xDEAD_BEEF_DEAD_BEEF  # Compilers copy undefined registers about, so reading one is no error.


@lru_cache(maxsize=4096)
def _constant(value: int, bits: int, size: int) -> np.ndarray:
    return np.full(size, value % (1 << bits), UNSIGNED[bits])


class Lanes:
    """The lanes of one warp, or of several warps end to end. An instruction acts on those in `active`.

    An array is never changed once a register holds it, so registers may share arrays.
    """

    def __init__(self, active: np.ndarray, target: Target, constants: bytes) -> None:
        self.active, self.size = active, len(active)
        self.target, self.constants = target, constants
        self.whole = False  # whether a write may disregard the inactive lanes
        self.registers: dict[str, np.ndarray] = {}
        # Until a `wgmma` is awaited, only a move or another `wgmma` may touch its results.
        self.in_flight: dict[str, int] = {}  # the commit group of each such register
        self._symbols: dict[tuple[str, int], np.ndarray] = {}

    def symbol(self, name: str) -> Any:
        """Returns the value of a special register or the address of a variable, for all lanes or for each."""
        raise NotImplementedError

    def unwritten(self, register: Register) -> np.ndarray:
        """Returns the value of a register that these lanes have not written."""
        return _constant(_POISON, register.bits, self.size)

    def latest(self, register: Register) -> np.ndarray:
        """Returns a register's value, even if the `wgmma` that writes it has not been awaited."""
        value = self.registers.get(register.name)
        return self.unwritten(register) if value is None else value

    def bits(self, operand: Any, width: int) -> np.ndarray:
        """Returns an operand's value in every lane, as unsigned integers of `width` bits."""
        # This is the emulator's hottest code, and `type(...) is` takes half the time of `isinstance`.
        if type(operand) is Register:
            name, bits = operand
            if name in self.in_flight:
                raise EmulationError(f"{operand} is read before its wgmma was awaited")
            value = self.registers.get(name)
            if value is None:
                value = self.unwritten(operand)
            return value if bits == width else value.astype(UNSIGNED[width])
        if isinstance(operand, int):
            return _constant(operand, width, self.size)
        if isinstance(operand, Negated):
            return ~self.bits(operand.predicate, 1)
        if not isinstance(operand, str):
            raise EmulationError("an operand has a form that is not modelled")
        if (operand, width) not in self._symbols:
            self._symbols[operand, width] = np.full(self.size, self.symbol(operand)).astype(UNSIGNED[width])
        return self._symbols[operand, width]

    def get(self, operand: Any, kind: str) -> np.ndarray:
        """Returns an operand's value in every lane, as the PTX type `kind`."""
        dtype = DTYPES[kind]
        value = self.bits(operand, WIDTHS[kind])
        return value if value.dtype is dtype else value.view(dtype)

    def uniform(self, operand: Any, kind: str) -> int:
        """Returns the value of an operand that must be the same in every active lane."""
        if isinstance(operand, int):
            return int(self.get(operand, kind)[0])
        self.require_defined(operand, "controls this instruction")
        values = self.get(operand, kind)[self.active]
        if values.tobytes() != values[:1].tobytes() * len(values):
            raise EmulationError("the lanes disagree on an operand that must be uniform")
        return int(values[0])

    def set(self, register: Register | None, value: np.ndarray) -> None:
        """Writes a register in the active lanes.

        A float is stored as its bits. An integer is cut to fit, or extended according to its own signedness.
        """
        if register is None:
            return
        name, bits = register
        if value.dtype is not UNSIGNED[bits]:
            if value.dtype.kind == "f":
                value = value.view(UNSIGNED[8 * value.itemsize])
            value = value.astype(UNSIGNED[bits], copy=False)
        self.registers[name] = (
            value if self.whole else np.where(self.active, value, self.bits(register, bits))
        )
        self.note_write(register)

    def set_in_flight(self, register: Register, value: np.ndarray, commit_group: int) -> None:
        self.registers[register.name], self.in_flight[register.name] = value, commit_group

    def note_write(self, register: Register) -> None:
        self.in_flight.pop(register.name, None)

    def require_defined(self, operand: Any, use: str) -> None:
        """Raises if an operand has uninitialised bits. Only a single warp ever holds such bits."""

    def require_all_lanes(self) -> None:
        if np.count_nonzero(self.active) != self.size:
            raise EmulationError("this instruction needs every lane of the warp")

    @property
    def living(self) -> np.ndarray:
        """The lanes that have not exited."""
        raise NotImplementedError

"""The state of a running cluster: its blocks, their warps, and the warps' registers."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import GlobalMemory
from nvfp4.reference.emulator.parser import Register
from nvfp4.reference.emulator.shared_memory import SharedMemory

LANES = np.arange(32)
MAX_MBARRIERS = 128  # in a block; each takes a place in the vector clocks
_STORAGE: dict[int, Any] = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
_POISON = 0xDEAD_BEEF_DEAD_BEEF  # compilers copy undefined registers about, so reading one is no error


@cache
def _constant(value: int, bits: int) -> np.ndarray:
    return np.full(32, value % (1 << bits), _STORAGE[bits])


class Wait(NamedTuple):
    """What a blocking instruction returns. `then` runs once `ready` holds."""

    reason: str
    ready: Callable[[], bool]
    then: Callable[[], None] = lambda: None


@dataclass
class AsyncGroup:
    """Tensor-core work that was committed together."""

    shared_reads: list[np.ndarray] = field(default_factory=list)
    done: bool = False


class InFlight(NamedTuple):
    """A register's value that only a move or another MMA may touch until its group has been awaited."""

    value: np.ndarray
    group: AsyncGroup


@dataclass
class Path:
    """The lanes of a warp that stand at one instruction."""

    pc: int
    lanes: np.ndarray
    wait: Wait | None = None


class Launch(NamedTuple):
    memory: GlobalMemory
    symbols: dict[str, int]  # the addresses of parameters and shared arrays
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int


class Cluster:
    def __init__(self, launch: Launch, positions: list[tuple[int, int, int]]) -> None:
        self.launch = launch
        self.warps: list[Warp] = []
        self.agents = len(positions) * (-(-launch.threads // 32) + MAX_MBARRIERS)
        self.blocks = [Block(self, rank, position) for rank, position in enumerate(positions)]
        self.barrier: Any = None  # the round of `barrier.cluster` that is filling
        self.in_flight: list[tuple[Block, Callable[[], None]]] = []  # copies, by the step that completes each


class Block:
    def __init__(self, cluster: Cluster, rank: int, position: tuple[int, ...]) -> None:
        self.cluster, self.rank, self.position = cluster, rank, position
        self.shared = SharedMemory(cluster.launch.shared_bytes)
        self.barriers: dict[int, Any] = {}  # the rounds of `bar` that are filling
        self.mbarriers: dict[int, Any] = {}  # by shared address
        self.warps = [Warp(self, index) for index in range(-(-cluster.launch.threads // 32))]

    @property
    def exited(self) -> bool:
        return not any(warp.paths for warp in self.warps)


class Warp:
    """Instructions act on `active`, the lanes that are executing them."""

    def __init__(self, block: Block, index: int) -> None:
        self.block, self.index, self.launch = block, index, block.cluster.launch
        self.agent = len(block.cluster.warps)
        block.cluster.warps.append(self)
        self.clock = np.zeros(block.cluster.agents, np.int32)
        self.fenced_clock = self.clock.copy()  # as of the last release fence
        self.clock[self.agent] = 1
        self.proxy_fences: list[int] = []
        self.cluster_round: Any = None

        self.active, self.whole = 32 * index + LANES < self.launch.threads, False
        self.paths = [Path(0, self.active)]
        self._registers: dict[str, np.ndarray | InFlight] = {}
        self.unfenced: set[str] = set()  # registers written since the last wgmma.fence
        self.open_group, self.committed_groups = AsyncGroup(), deque[AsyncGroup]()

    def __str__(self) -> str:
        return f"warp {self.index} of block {self.block.position}"

    @property
    def time(self) -> int:
        return int(self.clock[self.agent])

    def release(self) -> np.ndarray:
        """The clock that orders all its accesses so far, and none to come."""
        published = self.clock.copy()
        self.clock[self.agent] += 1
        return published

    def acquire(self, clock: np.ndarray) -> None:
        np.maximum(self.clock, clock, out=self.clock)

    def _named(self, name: str) -> Any:
        launch, (stem, _, axis) = self.launch, name.partition(".")
        by_axis = {
            "%tid": (32 * self.index + LANES, 0, 0),
            "%ntid": (launch.threads, 1, 1),
            "%ctaid": self.block.position,
            "%nctaid": launch.grid,
        }
        if stem in by_axis:
            return by_axis[stem]["xyz".index(axis)]
        others = {"%laneid": LANES, "%cluster_ctarank": self.block.rank, **launch.symbols}
        if name not in others:
            raise EmulationError(f"the operand {name} is unknown")
        return others[name]

    def raw(self, register: Register) -> np.ndarray | InFlight:
        value = self._registers.get(register.name)
        return _constant(_POISON, register.bits) if value is None else value

    def bits(self, operand: Any, width: int) -> np.ndarray:
        """An operand in all 32 lanes, as unsigned integers of this width."""
        if isinstance(operand, Register):
            value = self.raw(operand)
            if isinstance(value, InFlight):
                if not value.group.done:
                    raise EmulationError(f"{operand.name.split('#')[0]} is read before its wgmma was awaited")
                value = value.value
            return value if operand.bits == width else value.astype(_STORAGE[width])
        if isinstance(operand, int):
            return _constant(operand, width)
        return np.broadcast_to(self._named(operand), 32).astype(_STORAGE[width])

    def get(self, operand: Any, kind: str) -> np.ndarray:
        """An operand as a PTX type: "pred", "b16", "u32", "s64", "f32" and so on."""
        if kind == "pred":
            return self.bits(operand, 1)
        width = int(kind[1:])
        value = self.bits(operand, width)
        return value if kind[0] in "bu" else value.view(f"{'i' if kind[0] == 's' else 'f'}{width // 8}")

    def uniform(self, operand: Any, kind: str) -> int:
        """An operand that every active lane must agree on."""
        values = self.get(operand, kind)[self.active]
        if (values != values[0]).any():
            raise EmulationError("the lanes disagree on an operand that must be uniform")
        return int(values[0])

    def set(self, register: Register | None, value: np.ndarray) -> None:
        """Floats are stored as their bits. Integers are extended by their own sign, or cut."""
        if register is None:
            return
        if value.dtype.kind == "f":
            value = value.view(f"u{value.itemsize}")
        value = value.astype(_STORAGE[register.bits], copy=False)
        if not self.whole:
            value = np.where(self.active, value, self.bits(register, register.bits))
        self._registers[register.name] = value
        self.unfenced.add(register.name)

    def set_in_flight(self, register: Register, value: InFlight) -> None:
        self._registers[register.name] = value

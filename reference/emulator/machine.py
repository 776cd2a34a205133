"""The state of a running cluster: its CTAs, their warps, and the warps' registers."""

import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.emulator.data import UNWRITTEN, Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import GlobalMemory
from nvfp4.reference.emulator.parser import Instruction, Negated, Register
from nvfp4.reference.emulator.shared_memory import SharedMemory
from nvfp4.reference.emulator.targets import Target
from nvfp4.reference.emulator.tensor_memory import TENSOR_AGENTS, TensorMemory, TensorQueue

LANES = np.arange(32)
MAX_MBARRIERS = 128  # The number in a CTA is limited because each takes a place in the vector clocks.
RANK_SHIFT = 24  # As on the card, a shared address holds its CTA's rank in the cluster from this bit up.
UNSIGNED = {1: np.dtype(bool)} | {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}
DTYPES: dict[str, Any] = {"pred": UNSIGNED[1]} | {  # the NumPy dtype of each PTX type
    f"{letter}{bits}": np.dtype(f"{code}{bits // 8}")
    for letter, code in zip("busf", "uuif", strict=True)
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
WIDTHS = {kind: 1 if kind == "pred" else int(kind[1:]) for kind in DTYPES}
_POISON = 0xDEAD_BEEF_DEAD_BEEF  # Compilers copy undefined registers about, so reading one is no error.

Shape = tuple[int, int, int]


@cache
def _constant(value: int, bits: int) -> np.ndarray:
    return np.full(32, value % (1 << bits), UNSIGNED[bits])


class Wait(NamedTuple):
    """An instruction returns this to make its lanes wait. `then` runs once `ready` returns true."""

    reason: Callable[[], str]
    ready: Callable[[], bool]
    then: Callable[[], None] = lambda: None


@dataclass
class CommitGroup:
    """The `wgmma` operations, or the bulk stores, that a warp commits together and later awaits."""

    shared_reads: list[np.ndarray] = field(default_factory=list)
    done: bool = False


class InFlight(NamedTuple):
    """A `wgmma` result in a register. Only a move or another MMA may touch it until it has been awaited."""

    value: np.ndarray
    commit_group: CommitGroup


class Undefined(NamedTuple):
    """The uninitialised bits of a register in each lane, and the number of the read that they stem from."""

    mask: np.ndarray
    origin: int


class Signal(NamedTuple):
    """An asynchronous completion on its way to a CTA's mbarrier. Signals of one `queue` arrive in order."""

    cta: "Cta"
    name: str
    complete: Callable[[], None]
    queue: object = None


@dataclass
class Path:
    """The lanes of a warp that stand at one instruction."""

    pc: int
    lanes: np.ndarray
    wait: Wait | None = None


class Launch(NamedTuple):
    """The settings and state that every cluster of one kernel launch shares."""

    memory: GlobalMemory
    target: Target
    symbols: dict[str, int]  # the addresses of parameters, and of variables in global memory
    shared: dict[str, int]  # the offset of each variable in shared memory
    local: dict[str, int]  # the offset of each variable in a thread's local memory
    shared_bytes: int
    dynamic_bytes: int
    local_bytes: int
    grid: Shape
    cluster: Shape
    cta_shape: Shape  # threads along x, y and z
    allow_scale_reuse: bool
    rng: random.Random
    origins: list[str]  # a description of each uninitialised read so far, numbered from 1


class Cluster:
    """The CTAs that run at the same time.

    Its vector clocks (see `ordering`) list the warps first, then their tcgen05 agents, then the mbarriers.
    """

    def __init__(self, launch: Launch, positions: list[Shape]) -> None:
        self.launch = launch
        self.warps: list[Warp] = []
        warps = len(positions) * ceil_div(math.prod(launch.cta_shape), 32)
        self.tensor_agents = slice(warps, warps * (1 + TENSOR_AGENTS))
        self.agents = self.tensor_agents.stop + len(positions) * MAX_MBARRIERS
        self.ctas = [Cta(self, rank, position) for rank, position in enumerate(positions)]
        self.barrier: Any = None  # the round of `barrier.cluster` that is collecting arrivals
        self.in_flight: list[Signal] = []


class Cta:
    """One thread block, with its warps, its barriers, and its shared and tensor memory."""

    def __init__(self, cluster: Cluster, rank: int, position: Shape) -> None:
        self.cluster, self.rank, self.position = cluster, rank, position
        self.shared = SharedMemory(cluster.launch.shared_bytes)
        self.barriers: dict[int, Any] = {}  # the current round of each `bar`, by its number
        self.mbarriers: dict[int, Any] = {}  # keyed by offset in shared memory
        self.mbarriers_made = 0
        self.pair_request: Any = None  # a `cta_group::2` alloc or dealloc that awaits the peer's
        # When another CTA's warp accesses this memory, its time and count of cluster arrivals are kept here.
        self.visits: dict[Warp, tuple[int, int]] = {}
        self.warps = [Warp(self, index) for index in range(ceil_div(math.prod(cluster.launch.cta_shape), 32))]

    @cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory(self.cluster.launch.allow_scale_reuse)

    @property
    def exited(self) -> bool:
        return not any(warp.paths for warp in self.warps)

    def check_exit(self) -> None:
        for signal in self.cluster.in_flight:
            if signal.cta is self:
                raise EmulationError(f"the CTA exits while a {signal.name} into it is in flight")
        if "tensor_memory" in vars(self) and (held := sum(self.tensor_memory.allocations.values())):
            raise EmulationError(f"the CTA exits with {held} columns of tensor memory leaked")
        for visitor, (time, arrivals) in self.visits.items():
            if not any(
                warp.clock[visitor.agent] >= time or warp.cluster_waits > arrivals for warp in self.warps
            ):
                raise EmulationError(
                    f"the CTA has exited with no barrier since {visitor} accessed its shared memory"
                )


class Warp:
    """One warp's registers and synchronisation state. An instruction acts on the lanes in `active`."""

    instruction: Instruction

    def __init__(self, cta: Cta, index: int) -> None:
        cluster = cta.cluster
        self.cta, self.index = cta, index
        self.launch = cluster.launch
        self.agent = len(cluster.warps)
        cluster.warps.append(self)
        self.clock = np.zeros(cluster.agents, np.int32)
        self.fenced_clock = self.clock.copy()  # the clock at the last release fence
        self.observed = self.clock.copy()  # What relaxed waits saw orders nothing until an acquire fence.
        self.clock[self.agent] = 1
        self.proxy_fences: list[int] = []
        self.cluster_round: Any = None
        self.cluster_arrivals = self.cluster_waits = 0
        self.lane_barriers: dict[int, np.ndarray] = {}  # the lanes at `bar.warp.sync`, by member mask

        self.active = 32 * index + LANES < math.prod(self.launch.cta_shape)
        self.whole = False  # whether every living lane is active
        self.paths = [Path(0, self.active)]
        self.registers: dict[str, np.ndarray | InFlight] = {}
        self.undefined: dict[str, Undefined] = {}
        self._specials: dict[tuple[str, int], np.ndarray] = {}  # special registers, by name and width
        self._local = self.launch.memory.allocate(32 * self.launch.local_bytes)

        self.unfenced: set[str] = set()  # registers written since the last wgmma.fence
        self.open_wgmmas, self.committed_wgmmas = CommitGroup(), deque[CommitGroup]()
        self.open_stores, self.committed_stores = CommitGroup(), deque[CommitGroup]()
        # Each `cp.async` in flight has its lanes, their commit groups, and the shared offsets that it writes.
        self.copies: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.copy_commits = np.zeros(32, np.int64)  # each lane's count of `cp.async` commits
        self.tensor = TensorQueue(cluster.tensor_agents.start + TENSOR_AGENTS * self.agent, cluster.agents)

    def __str__(self) -> str:
        return f"warp {self.index} of CTA {self.cta.position}"

    @property
    def time(self) -> int:
        return int(self.clock[self.agent])

    @property
    def living(self) -> np.ndarray:
        return reduce(or_, [path.lanes for path in self.paths])

    def owner_of(self, agent: int) -> "Warp | None":
        """Returns the warp of this cluster that an agent belongs to, or None if the agent is an mbarrier."""
        cluster = self.cta.cluster
        if agent >= cluster.tensor_agents.stop:
            return None
        first = cluster.tensor_agents.start
        return cluster.warps[agent if agent < first else (agent - first) // TENSOR_AGENTS]

    def release(self) -> np.ndarray:
        """Returns a clock that covers all of this warp's accesses so far, and none of its later ones."""
        published = self.clock.copy()
        self.clock[self.agent] += 1
        return published

    def acquire(self, clock: np.ndarray) -> None:
        np.maximum(self.clock, clock, out=self.clock)

    def require_all_lanes(self) -> None:
        if np.count_nonzero(self.active) != 32:
            raise EmulationError("this instruction needs every lane of the warp")

    def only_lane(self) -> int:
        if (count := np.count_nonzero(self.active)) != 1:
            raise EmulationError(f"{count} lanes each start this operation; only one is modelled")
        return int(self.active.argmax())

    def _special(self, name: str) -> Any:
        launch, cta = self.launch, self.cta
        stem, _, axis = name.partition(".")
        if name in launch.symbols:
            return launch.symbols[name]
        threads = 32 * self.index + LANES
        width, height, _ = launch.cta_shape
        by_axis: dict[str, Any] = {
            "%tid": (threads % width, threads // width % height, threads // (width * height)),
            "%ntid": launch.cta_shape,
            "%ctaid": cta.position,
            "%nctaid": launch.grid,
            "%cluster_ctaid": np.mod(cta.position, launch.cluster),
            "%cluster_nctaid": launch.cluster,
            "%clusterid": np.floor_divide(cta.position, launch.cluster),
            "%nclusterid": np.floor_divide(launch.grid, launch.cluster),
        }
        if stem in by_axis and axis in ("x", "y", "z"):
            return by_axis[stem]["xyz".index(axis)]
        if name in launch.shared:
            return launch.shared[name] + (cta.rank << RANK_SHIFT)
        if name in launch.local:
            return self._local.pointer + launch.local_bytes * LANES + launch.local[name]
        others = {
            "WARP_SZ": 32,
            "%laneid": LANES,
            "%warpid": self.index,
            "%lanemask_lt": (1 << LANES) - 1,
            "%cluster_ctarank": cta.rank,
            "%cluster_nctarank": len(cta.cluster.ctas),
            "%dynamic_smem_size": launch.dynamic_bytes,
        }
        if name not in others:
            raise EmulationError(f"the operand {name} is not modelled")
        return others[name]

    def raw(self, register: Register) -> np.ndarray | InFlight:
        value = self.registers.get(register.name)
        return _constant(_POISON, register.bits) if value is None else value

    def latest(self, register: Register) -> np.ndarray:
        """Returns a register's value, even if the `wgmma` that writes it has not been awaited."""
        value = self.raw(register)
        return value.value if isinstance(value, InFlight) else value

    def bits(self, operand: Any, width: int) -> np.ndarray:
        """Returns an operand's value in all 32 lanes, as unsigned integers of `width` bits."""
        # This is the emulator's hottest code, and `type(...) is` takes half the time of `isinstance`.
        if type(operand) is Register:
            name, bits = operand
            value: Any = self.registers.get(name)
            if value is None:
                value = _constant(_POISON, bits)
            elif type(value) is InFlight:
                if not value.commit_group.done:
                    raise EmulationError(f"{name.split('#')[0]} is read before its wgmma was awaited")
                value = value.value
            return value if bits == width else value.astype(UNSIGNED[width])
        if isinstance(operand, int):
            return _constant(operand, width)
        if isinstance(operand, Negated):
            return ~self.bits(operand.predicate, 1)
        if not isinstance(operand, str):
            raise EmulationError("an operand has a form that is not modelled")
        if (operand, width) not in self._specials:
            self._specials[operand, width] = np.full(32, self._special(operand)).astype(UNSIGNED[width])
        return self._specials[operand, width]

    def get(self, operand: Any, kind: str) -> np.ndarray:
        """Returns an operand's value in all 32 lanes, as the PTX type `kind`."""
        dtype = DTYPES[kind]
        value = self.bits(operand, WIDTHS[kind])
        return value if value.dtype is dtype else value.view(dtype)

    def uniform(self, operand: Any, kind: str) -> int:
        """Returns the value of an operand that must be the same in every active lane."""
        if isinstance(operand, int):
            return int(self.get(operand, kind)[0])
        self.require_defined(operand, "controls this instruction")
        values = self.get(operand, kind)[self.active]
        if np.count_nonzero(values != values[0]):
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
        if not self.whole:
            value = np.where(self.active, value, self.bits(register, bits))
        self.registers[name] = value
        self.unfenced.add(name)
        if name in self.undefined:
            self.mark(register, _constant(0, bits), 0)

    def set_in_flight(self, register: Register, value: InFlight) -> None:
        self.registers[register.name] = value
        self.undefined.pop(register.name, None)

    def gather(self, operands: Sequence[Any], width: int) -> Data:
        """Returns the bytes of a vector operand, as [lane, operand, byte]."""
        values = np.array([self.bits(operand, width) for operand in operands]).T.copy()
        return Data(values[..., None].view(np.uint8), self.marks(operands, width))

    def scatter(self, registers: Sequence[Any], data: Data, sign: str = "u") -> None:
        """Writes [lane, register, byte] data to a vector of registers. It is the inverse of `gather`."""
        kind = DTYPES[f"{'s' if sign == 's' else 'u'}{8 * data.bytes.shape[-1]}"]
        values = np.ascontiguousarray(data.bytes).view(kind)[..., 0].T.copy()
        if len(registers) != len(values):
            raise EmulationError(f"this instruction needs {len(values)} registers, not {len(registers)}")
        for register, value in zip(registers, values, strict=True):
            self.set(register, value)
        self.mark_vector(registers, data, kind)

    def marks(self, operands: Sequence[Any], width: int) -> np.ndarray | None:
        """Returns the `Data.marks` of a vector operand, or None if all its bytes are initialised."""
        if not self.undefined:
            return None
        marks = np.zeros((32, len(operands), width // 8), np.int32)
        for index, operand in enumerate(operands):
            if isinstance(operand, Register) and (found := self.undefined.get(operand.name)):
                marks[:, index] = (
                    found.mask.astype(UNSIGNED[width])[:, None].view(np.uint8) != 0
                ) * found.origin
        return marks if marks.any() else None

    def mark_vector(self, registers: Sequence[Any], data: Data, kind: Any = np.uint32) -> None:
        if data.marks is not None:
            masks = np.ascontiguousarray((data.marks != 0) * np.uint8(0xFF)).view(kind)[..., 0].T
            for register, mask, origin in zip(registers, masks, data.marks.max((0, 2)), strict=True):
                if register is not None:
                    self.mark(register, mask.astype(UNSIGNED[register.bits]), int(origin))

    def mark(self, register: Register, mask: np.ndarray, origin: int) -> None:
        """Records which bits of a register are uninitialised in the active lanes."""
        old = self.undefined.pop(register.name, None)
        fresh = mask * self.active
        mask = fresh if old is None else np.where(self.active, mask, old.mask)
        if np.count_nonzero(mask):
            self.undefined[register.name] = Undefined(
                mask, origin if old is None or fresh.any() else old.origin
            )

    def trace(self, data: Data, describe: Callable[[int], str]) -> Data:
        """Makes this instruction the origin of any bytes that were never written."""
        if data.marks is not None and (unwritten := data.marks == UNWRITTEN).any():
            self.launch.origins.append(
                f"{describe(int(unwritten.argmax()))}, read by {self} at {self.instruction}"
            )
            data.marks[unwritten] = len(self.launch.origins)
        return data

    def refuse(self, origin: int, use: str) -> None:
        """Raises an error that names the uninitialised read number `origin`. An origin of 0 passes."""
        if origin:
            raise EmulationError(
                f"an uninitialised value {use}; it stems from {self.launch.origins[origin - 1]}"
            )

    def require_defined(self, operand: Any, use: str) -> None:
        found = self.undefined.get(operand.name) if self.undefined and isinstance(operand, Register) else None
        if found and found.mask[self.active].any():
            self.refuse(found.origin, use)

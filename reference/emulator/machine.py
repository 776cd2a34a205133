"""The state of a running cluster: its CTAs, their warps, and the warps' registers."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import floordiv, mod, or_
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.emulator.breaches import Breaches
from nvfp4.reference.emulator.data import UNWRITTEN, Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import GlobalMemory
from nvfp4.reference.emulator.ordering import new_clock
from nvfp4.reference.emulator.program import Instruction, Register
from nvfp4.reference.emulator.registers import DTYPES, LANES, UNSIGNED, Lanes
from nvfp4.reference.emulator.shared_memory import SharedMemory
from nvfp4.reference.emulator.targets import Target
from nvfp4.reference.emulator.tensor_memory import TENSOR_AGENTS, TensorMemory, TensorQueue

MAX_MBARRIERS = 256  # The number in a CTA is limited because each takes a place in the vector clocks.
RANK_SHIFT = 24  # As on the card, a shared address holds its CTA's rank in the cluster from this bit up.

Shape = tuple[int, int, int]


class Wait(NamedTuple):
    """An instruction returns this to make its lanes wait. `then` runs once `ready` returns true.

    A wait with a time limit has `time_out`, which runs instead if nothing else can happen.
    """

    reason: Callable[[], str]
    ready: Callable[[], bool]
    then: Callable[[], None] = lambda: None
    time_out: Callable[[], None] | None = None


class CommitGroups:
    """A warp's bulk stores, in the groups that it commits and later awaits."""

    def __init__(self) -> None:
        self.open: list[np.ndarray] = []  # the shared offsets that each uncommitted operation reads
        self._committed: deque[list[np.ndarray]] = deque()

    def commit(self) -> None:
        self._committed.append(self.open)
        self.open = []

    def end(self, may_remain: int) -> list[np.ndarray]:
        """Ends the older groups, as late as hardware could, and returns the offsets that they read."""
        ended = [self._committed.popleft() for _ in range(len(self._committed) - may_remain)]
        return [offsets for group in ended for offsets in group]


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
    constants: bytes  # the constant bank, which holds the parameters and the variables in constant memory
    constants_pointer: int  # the generic address of the constant bank
    symbols: dict[str, int]  # the address of each variable in its own state space, unless that is shared
    shared: dict[str, int]  # the offset of each variable in shared memory
    shared_bytes: int
    dynamic_bytes: int
    local_bytes: int
    grid: Shape
    cluster: Shape
    cta_shape: Shape  # threads along x, y and z
    allow_scale_reuse: bool
    breaches: Breaches
    origins: list[str]  # a description of each uninitialised read so far, numbered from 1
    waiting: list[Shape]  # the first CTA of each cluster that has yet to start


class Cluster:
    """The CTAs that can reach each other's shared memory.

    Its vector clocks (see `ordering`) list the warps first, then their tcgen05 agents, then the mbarriers.
    """

    def __init__(self, launch: Launch, corner: Shape, rng: random.Random) -> None:
        self.launch, self.rng = launch, rng
        self.warps: list[Warp] = []
        x, y, z = corner
        positions = [(x + i, y + j, z + k) for k, j, i in np.ndindex(launch.cluster[::-1])]
        warps = len(positions) * ceil_div(math.prod(launch.cta_shape), 32)
        self.tensor_agents = slice(warps, warps * (1 + TENSOR_AGENTS))
        self.agents = self.tensor_agents.stop + len(positions) * MAX_MBARRIERS
        self.ctas = [Cta(self, rank, position) for rank, position in enumerate(positions)]
        self.barrier: Any = None  # the round of `barrier.cluster` that is collecting arrivals
        self.in_flight: list[Signal] = []
        self.time_outs = 0  # how often its waits have timed out since an mbarrier changed phase


class Cta:
    """One thread block, with its warps, its barriers, and its shared and tensor memory."""

    def __init__(self, cluster: Cluster, rank: int, position: Shape) -> None:
        self.cluster, self.rank, self.position = cluster, rank, position
        self.shared = SharedMemory(cluster.launch.shared_bytes)
        self.barriers: dict[int, Any] = {}  # the current round of each `bar`, by its number
        self.mbarriers: dict[int, Any] = {}  # keyed by offset in shared memory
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

    def check_exit(self, last: "Warp") -> None:
        for signal in self.cluster.in_flight:
            if signal.cta is self:
                problem = f"the CTA exits while a {signal.name} into it is in flight"
                if signal.name == "copy":
                    raise EmulationError(problem)
                last.breach(problem)
        if "tensor_memory" in vars(self) and (held := sum(self.tensor_memory.allocations.values())):
            raise EmulationError(f"the CTA exits with {held} columns of tensor memory leaked")
        for visitor, (time, arrivals) in self.visits.items():
            if not any(
                warp.clock[visitor.agent] >= time or warp.cluster_waits > arrivals for warp in self.warps
            ):
                raise EmulationError(
                    f"the CTA has exited with no barrier since {visitor} accessed its shared memory"
                )


class Warp(Lanes):
    """One warp's registers and synchronisation state."""

    instruction: Instruction

    def __init__(self, cta: Cta, index: int) -> None:
        cluster = cta.cluster
        self.cta, self.index = cta, index
        self.launch = launch = cluster.launch
        super().__init__(32 * index + LANES < math.prod(launch.cta_shape), launch.target, launch.constants)
        self.agent = len(cluster.warps)
        cluster.warps.append(self)
        self.clock = new_clock(cluster.agents)
        self.fenced_clock = self.clock.copy()  # the clock at the last release fence
        self.observed = self.clock.copy()  # What relaxed waits saw orders nothing until an acquire fence.
        self.clock[self.agent] = 1
        self.proxy_fences: list[int] = []
        self.cluster_round: Any = None
        self.cluster_arrivals = self.cluster_waits = 0
        self.lane_barriers: dict[int, np.ndarray] = {}  # the lanes at `bar.warp.sync`, by member mask

        self.paths = [Path(0, self.active)]
        self.undefined: dict[str, Undefined] = {}

        self.unfenced: set[str] = set()  # registers written since the last wgmma.fence
        self.wgmma_commits = 0  # This is also the time of the agent `tensor.pipe`, on a card with wgmma.
        self.stores = CommitGroups()
        # Each `cp.async` in flight has its lanes, their commit groups, and the shared offsets that it writes.
        self.copies: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.copy_commits = np.zeros(32, np.int64)  # each lane's count of `cp.async` commits
        self.tensor = TensorQueue(self.agent, cluster.tensor_agents, cluster.agents)

    def __str__(self) -> str:
        return f"warp {self.index} of CTA {self.cta.position}"

    def locate(self, problem: object) -> str:
        return f"{problem} ({self}, {self.instruction})"

    @cached_property
    def local_memory(self) -> Any:
        return self.launch.memory.allocate(32 * self.launch.local_bytes)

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

    def release(self, relaxed: bool = False) -> np.ndarray:
        """Returns a clock that covers all of this warp's accesses so far, and none of its later ones.

        If it is `relaxed`, the ISA promises only those before the last release fence.
        """
        formal = self.fenced_clock if relaxed else self.clock
        published = np.concatenate([formal[: self.cta.cluster.agents], self.in_practice()])
        self.clock[self.agent] += 1
        return published

    def in_practice(self) -> np.ndarray:
        """Returns what a card orders before this warp's next access, even with no fence or `wait::ld`."""
        known = np.maximum(np.maximum(self.clock, self.observed), self.tensor.clock)
        agents = self.cta.cluster.agents
        known[self.tensor.loads] = self.tensor.counts[self.tensor.loads]
        return np.maximum(known[:agents], known[agents:])

    def breach(self, problem: str) -> None:
        """Reports a fault that cards tolerate. It raises only if the launch is strict."""
        self.launch.breaches.add(problem, self, self.instruction)

    def acquire(self, clock: np.ndarray) -> None:
        np.maximum(self.clock, clock, out=self.clock)

    def each_lane(self) -> Iterator[int]:
        """Makes each active lane the only one in turn, for an operation that each thread starts."""
        lanes = self.active
        for lane in np.flatnonzero(lanes).tolist():
            self.active = np.equal(LANES, lane)
            yield lane
        self.active = lanes

    def only_lane(self) -> int:
        if (count := np.count_nonzero(self.active)) != 1:
            raise EmulationError(f"{count} lanes each start this operation; only one is modelled")
        return int(self.active.argmax())

    def symbol(self, name: str) -> Any:
        launch, cta = self.launch, self.cta
        stem, _, axis = name.partition(".")
        if name in launch.symbols:
            return launch.symbols[name]
        if name in launch.shared:
            return launch.shared[name] + (cta.rank << RANK_SHIFT)
        if stem == "%tid" and axis in ("x", "y", "z"):
            side = "xyz".index(axis)
            return (32 * self.index + LANES) // math.prod(launch.cta_shape[:side]) % launch.cta_shape[side]
        by_axis: dict[str, Any] = {
            "%ntid": launch.cta_shape,
            "%ctaid": cta.position,
            "%nctaid": launch.grid,
            "%cluster_ctaid": [*map(mod, cta.position, launch.cluster)],
            "%cluster_nctaid": launch.cluster,
            "%clusterid": [*map(floordiv, cta.position, launch.cluster)],
            "%nclusterid": [*map(floordiv, launch.grid, launch.cluster)],
        }
        if stem in by_axis and axis in ("x", "y", "z"):
            return by_axis[stem]["xyz".index(axis)]
        others = {
            "WARP_SZ": 32,
            "%laneid": LANES,
            "%warpid": self.index,
            "%lanemask_lt": (1 << LANES) - 1,
            "%lanemask_le": (2 << LANES) - 1,
            "%lanemask_eq": 1 << LANES,
            "%lanemask_ge": ~((1 << LANES) - 1),
            "%lanemask_gt": ~((2 << LANES) - 1),
            "%cluster_ctarank": cta.rank,
            "%cluster_nctarank": len(cta.cluster.ctas),
            "%dynamic_smem_size": launch.dynamic_bytes,
        }
        if name not in others:
            raise EmulationError(f"the operand {name} is not modelled")
        return others[name]

    def note_write(self, register: Register) -> None:
        name = register.name
        self.in_flight.pop(name, None)
        self.unfenced.add(name)
        if name in self.undefined:
            self.mark(register, self.bits(0, register.bits), 0)

    def set_in_flight(self, register: Register, value: np.ndarray, commit_group: int) -> None:
        super().set_in_flight(register, value, commit_group)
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
        for index, register in enumerate(registers):
            self.set(register, values[index])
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

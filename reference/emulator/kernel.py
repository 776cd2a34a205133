"""Launches a parsed kernel's grid, a few clusters at a time, in an order drawn from a seed."""

import itertools
import math
import random
from collections.abc import Sequence

import numpy as np

from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.emulator.breaches import Breaches
from nvfp4.reference.emulator.global_memory import GlobalMemory
from nvfp4.reference.emulator.instructions import look_up
from nvfp4.reference.emulator.instructions.tcgen05_memory import check_one_cta_group
from nvfp4.reference.emulator.machine import Cluster, Launch, Shape
from nvfp4.reference.emulator.parser import parse
from nvfp4.reference.emulator.program import Variable
from nvfp4.reference.emulator.scheduler import Scheduler

_RESIDENT_WARPS = 64  # Clusters run at the same time until they have this many warps.


def _lay_out(variables: list[Variable]) -> tuple[dict[str, int], int]:
    """Returns each variable's offset, and the end of the last. Dynamic arrays all start at that end."""
    offsets = {}
    end = 0
    for variable in sorted(variables, key=lambda v: (0, 0) if v.nbytes else (1, -v.alignment)):
        offsets[variable.name] = end = ceil_div(end, variable.alignment) * variable.alignment
        end += variable.nbytes
    return offsets, end


class Kernel:
    """A parsed kernel, with a handler for each of its instructions.

    An instruction that is not modelled is an error here, even if it would never run. So is one whose result
    the ISA does not fix to the bit, such as `ex2.approx`, unless `approximate` is set.
    """

    def __init__(self, ptx: str, entry: str | None = None, *, approximate: bool = False) -> None:
        self.program = parse(ptx, entry)
        code = self.program.instructions
        self._scheduler = Scheduler(code, look_up(code, self.program.target, approximate))
        check_one_cta_group(code)

    def _check_shapes(self, grid: Shape, cluster: Shape, cta_shape: Shape) -> None:
        directives = {name: (*sides, 1, 1)[:3] for name, sides in self.program.directives.items()}
        most = min(math.prod(directives.get("maxntid", (1024,))), 1024)
        if math.prod(cta_shape) > most:
            raise ValueError(
                f"block={cta_shape} has {math.prod(cta_shape)} threads, but the kernel takes at most {most}"
            )
        for name, shape, directive in (
            ("block", cta_shape, "reqntid"),
            ("cluster", cluster, "reqnctapercluster"),
        ):
            if directives.get(directive, shape) != shape:
                raise ValueError(f"{name}={shape}, but the kernel's .{directive} is {directives[directive]}")
        if any(ctas % side for ctas, side in zip(grid, cluster, strict=True)):
            raise ValueError(f"cluster={cluster} does not divide grid={grid}; round the grid up")
        if math.prod(cluster) > 16:
            raise ValueError(f"cluster={cluster} has more than the 16 CTAs that a card allows")

    def launch(
        self,
        memory: GlobalMemory,
        arguments: Sequence[bytes],
        grid: Shape,
        threads: int | Shape,
        *,
        cluster: Shape = (1, 1, 1),
        shared_bytes: int = 0,
        seed: int = 0,
        allow_scale_reuse: bool = False,
        breaches: Breaches | None = None,
    ) -> None:
        """Runs the grid, strictly unless `breaches` says otherwise.

        `arguments` has each parameter's bytes, and `shared_bytes` is the size of dynamic shared memory.
        """
        program = self.program
        cta_shape = (threads, 1, 1) if isinstance(threads, int) else threads
        if [len(argument) for argument in arguments] != (sizes := [p.nbytes for p in program.parameters]):
            raise ValueError(f"the kernel takes arguments of {sizes} bytes")
        self._check_shapes(grid, cluster, cta_shape)
        contents = program.constants | dict(zip(program.parameters, arguments, strict=True))
        in_bank, _ = _lay_out(list(contents))
        constants = b""
        for variable, raw in contents.items():
            constants = constants.ljust(in_bank[variable.name], b"\0") + raw
        bank = memory.adopt(np.frombuffer(constants, np.uint8))
        buffers = {v.name: memory.upload(np.frombuffer(raw, np.uint8)) for v, raw in program.globals.items()}
        (shared, static_bytes), (local, local_bytes) = _lay_out(program.shared), _lay_out(program.local)
        launch = Launch(
            memory=memory,
            target=program.target,
            constants=constants,
            constants_pointer=bank.pointer,
            symbols=in_bank | local | {name: buffer.pointer for name, buffer in buffers.items()},
            shared=shared,
            shared_bytes=static_bytes + shared_bytes,
            dynamic_bytes=shared_bytes,
            local_bytes=ceil_div(local_bytes, 32) * 32,
            grid=grid,
            cluster=cluster,
            cta_shape=cta_shape,
            allow_scale_reuse=allow_scale_reuse,
            breaches=breaches or Breaches(strict=True),
            origins=[],
            waiting=[(x, y, z) for x, y, z in itertools.product(*map(range, (0, 0, 0), grid, cluster))],
        )
        self._run(launch, random.Random(seed))

    def _run(self, launch: Launch, rng: random.Random) -> None:
        corners = launch.waiting
        rng.shuffle(corners)
        warps = math.prod(launch.cluster) * ceil_div(math.prod(launch.cta_shape), 32)
        resident = ceil_div(_RESIDENT_WARPS, warps)
        with np.errstate(all="ignore"):
            while corners:
                wave, corners[:] = corners[:resident], corners[resident:]
                wave_seed = rng.random()
                self._scheduler.run(
                    [Cluster(launch, corner, random.Random(wave_seed)) for corner in wave], rng
                )

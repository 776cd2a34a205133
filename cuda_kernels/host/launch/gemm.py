"""Launches a GEMM. Callers have checked the shapes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nvfp4.cuda_kernels.host.families import FAMILIES, gemm_spec
from nvfp4.cuda_kernels.host.launch.elementwise import Queue
from nvfp4.cuda_kernels.host.operands import Panels, Slabs, Tokens
from nvfp4.cuda_kernels.host.planner.placement import Placement
from nvfp4.cuda_kernels.host.planner.schedule import Schedule
from nvfp4.cuda_kernels.host.specs import ITEM_BYTES, Epilogue, GemmArguments, Scalar
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.runtime.device import Grid
from nvfp4.cuda_kernels.runtime.toolchain import has_dependent_launch
from nvfp4.reference.fp8 import shifted
from nvfp4.reference.operations import Operation
from nvfp4.reference.quantization import Request, zero_block_scale

_PARAMETER_SLOTS = 3


class Results(NamedTuple):
    """Where a GEMM's one or two results go. The last four fields are for NVFP4 results."""

    dtype: str
    pointers: list[int]
    scales: tuple[int, ...] = (0,)
    request: Request | None = None
    global_scale: Scalar = Scalar(0, 0.0)
    hardware_cvt: bool = False


class Groups(NamedTuple):
    """The experts' offsets on the GPU, and whether to zero the rows after the last expert's."""

    offsets: int = 0
    fills_tail: bool = True


def is_plain(op: Operation, parameters: tuple[np.float32, ...], w: Panels) -> bool:
    """Says whether the epilogue can leave out the bias and the activation's parameters."""
    return not w.bias and parameters == op.default_parameters


def _epilogue(op: Operation, plain: bool, tile: Tile, n: int, results: Results) -> Epilogue:
    if results.request is not None:
        return Epilogue(op, "nvfp4", plain, recipe=results.request.recipe, hardware_cvt=results.hardware_cvt)
    outs, pair_bytes = results.pointers, 2 * ITEM_BYTES[results.dtype]
    epilogue = Epilogue(op, results.dtype, plain)
    if epilogue.span_columns(tile.strips) == 2 and (n % 2 or (outs[0] | outs[-1]) % pair_bytes):
        return replace(epilogue, aligned=False)
    return epilogue


def gemm(
    queue: Queue,
    op: Operation,
    parameters: tuple[np.float32, ...],
    schedule: Schedule,
    x: Tokens | Slabs,
    w: Panels,
    results: Results,
    groups: Groups,
    placement: Placement = Placement.EARLY,
    weight_shift: int = 0,
) -> None:
    """Queues the one kernel that does `op`. `parameters` are those of its activation."""
    device, tile, request = queue.device, schedule.tile, results.request
    parameter0, parameter1, parameter2 = parameters + (0.0,) * (_PARAMETER_SLOTS - len(parameters))
    in_place, divides = (x.in_place, x.divides) if isinstance(x, Slabs) else (False, False)
    shared = GemmArguments(
        out0=results.pointers[0],
        out1=results.pointers[-1],
        bias=w.bias,
        x_multiplier=x.multiplier.pointer,
        multiplier0=shifted(w.multipliers[0], weight_shift),
        multiplier1=shifted(w.multipliers[1], weight_shift),
        parameter0=parameter0,
        parameter1=parameter1,
        parameter2=parameter2,
        m=x.m,
        n=w.n,
        k=w.k,
        token_tiles=schedule.token_tiles,
        tile_tokens=schedule.tile_tokens,
        row_tiles=schedule.row_tiles,
        raster_group=schedule.raster_group,
        starts_cold=placement is Placement.COLD,
        offsets=groups.offsets,
        multipliers=w.expert_multipliers,
        experts=w.experts,
        expert_slabs=w.slabs,
        x_multiplier_stride=x.multiplier.stride,
        zeroed_end=x.m if groups.fills_tail else 0,
        sources=x.sources if isinstance(x, Tokens) else 0,
        out_scales0=results.scales[0],
        out_scales1=results.scales[-1],
        out_global_pointer=results.global_scale.pointer,
        out_global_value=results.global_scale.value,
        out_global_stride=results.global_scale.stride,
        out_reciprocal=request is not None and request.needs_reciprocal,
        zero_scale=0 if request is None else zero_block_scale(request.recipe),
        x_global_value=x.multiplier.value,
        x_divides=divides,
        token_scales=x.scales if tile.compute else 0,
    )
    epilogue = _epilogue(op, is_plain(op, parameters, w), tile, w.n, results)
    spec = gemm_spec(
        tile, x.dtype, epilogue, w.layout, w.experts > 0, in_place, one_multiply=weight_shift != 0
    )
    arguments = FAMILIES[tile.family].make_arguments(device, schedule, x, w, shared)
    dependent = has_dependent_launch(device.target) and placement is not Placement.LATE
    apart = dependent and placement is Placement.APART
    grid = Grid(schedule.ctas, schedule.split_ctas, dependent, tile.ctas, apart)
    device.launch(spec, arguments, grid, queue.stream)

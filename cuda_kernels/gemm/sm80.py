"""The portable kernel. A CTA takes one tile, and every warp both copies and multiplies.

Weights are decoded in registers into the A operand of a 16-bit `mma.sync`, from any packed layout.
Copies run `stages - 1` ahead, and one barrier for each stage both publishes it and frees the one before.
"""

from collections.abc import Callable
from typing import NamedTuple

from nvfp4.cuda_kernels.common.experts import count_token_tiles
from nvfp4.cuda_kernels.common.tile_scheduler import WorkTile, k_range, make_find_work_tile
from nvfp4.cuda_kernels.epilogue.store import Columns, make_fill_tail, make_find_columns
from nvfp4.cuda_kernels.epilogue.tile import make_finish_alone, make_finish_in_teams
from nvfp4.cuda_kernels.host.specs import Gemm, Sm80Arguments
from nvfp4.cuda_kernels.host.tiles.sm80 import GUESS_BYTES, Sm80Tile
from nvfp4.cuda_kernels.host.tiles.sm90 import TeamsTile
from nvfp4.cuda_kernels.mainloop.decode_cvt import with_decoder
from nvfp4.cuda_kernels.mainloop.load_cp_async import make_copy_weights, make_copy_x
from nvfp4.cuda_kernels.mainloop.mma_sync import make_multiply_stage
from nvfp4.cuda_kernels.mainloop.pipeline import Stage
from nvfp4.cuda_kernels.ptx import memory, mma, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, i32, u32, u64
from nvfp4.cuda_kernels.runtime.toolchain import has_dependent_launch


class Task(NamedTuple):
    """What one thread computes."""

    work: WorkTile
    team: int
    k_begin: int  # This is the team's split of K. It is empty for a team that the split leaves over.
    k_end: int
    thread: int  # its index in the team
    panel: int  # its panel's index in the tile
    strip: int


def build(spec: Gemm, target: str) -> DeviceFunction:
    spec, tile = with_decoder(spec, target), spec.tile
    assert isinstance(tile, Sm80Tile)
    follow_previous_kernel = threads.make_follow_previous_kernel(target)
    guess_experts = _make_guess_experts(target)
    fill_tail = make_fill_tail(spec, tile.threads)
    find_task = _make_find_task(spec, tile)
    main_loop = _make_main_loop(spec, threads.no_instruction if spec.grouped else follow_previous_kernel)
    find_columns = make_find_columns(spec.epilogue, spec.quads, spec.grouped)
    finish_alone, finish_in_teams = make_finish_alone(spec), make_finish_in_teams(spec)
    tokens, one_team, grouped = tile.tokens, tile.teams == 1, spec.grouped
    # Finding the columns first hides the loads of an expert's scales, but it takes registers.
    columns_first = grouped and tile.acc_registers <= 16
    # The largest tile has no registers to keep its expert and rows through the main loop.
    finds_twice = grouped and tile.acc_registers >= 128

    @device
    def columns_of(arguments: Sm80Arguments, task: Task) -> Columns:
        work, panel = task.work, task.work.panel + task.panel
        return find_columns(arguments.gemm, work, work.token, panel, task.strip, task.thread & 31)

    def kernel(arguments: Sm80Arguments) -> None:
        args = arguments.gemm
        if grouped:
            guess_experts(arguments)
            follow_previous_kernel()
            fill_tail(args)
            # The grid is as large as any offsets could need.
            if threads.cta_index() >= count_token_tiles(args, tokens, args.token_tiles) * args.row_tiles:
                return
        task = find_task(arguments)
        if columns_first:
            columns = columns_of(arguments, task)
            acc = main_loop(arguments, task)
        else:
            acc = main_loop(arguments, task)
            task = find_task(arguments) if finds_twice else task
            columns = columns_of(arguments, task)
        live_tokens = i32(task.work.token_end - task.work.token)
        if one_team:
            finish_alone(args, columns, acc, live_tokens)
        else:
            finish_in_teams(args, columns, acc, live_tokens, task.team, arguments.split_k)

    return kernel


def _make_guess_experts(target: str) -> Callable[[Sm80Arguments], None]:
    """Builds a prefetch that bets on the first experts, as memory would idle until the offsets are read."""
    possible = has_dependent_launch(target)

    @device
    def guess_experts(arguments: Sm80Arguments) -> None:
        cta = threads.cta_index()
        if possible and cta < arguments.guesses and threads.thread_index() == 0:
            memory.prefetch_bytes(arguments.weights + u64(GUESS_BYTES) * cta, GUESS_BYTES)

    return guess_experts


def _make_find_task(spec: Gemm, tile: Sm80Tile) -> Callable[[Sm80Arguments], Task]:
    find_work_tile = make_find_work_tile(spec)
    strips, team_threads, one_team = tile.strips, tile.consumer_threads, tile.teams == 1

    @device
    def find_task(arguments: Sm80Arguments) -> Task:
        args, thread = arguments.gemm, u32(threads.thread_index() % team_threads)
        team = u32(0) if one_team else threads.warp_uniform(threads.thread_index() // team_threads)
        k_begin, k_end = k_range(args.k, team, u32(1) if one_team else arguments.split_k)
        panel, strip = divmod(u32((thread >> 5) * strips), u32(2))
        return Task(find_work_tile(args, threads.cta_index()), team, k_begin, k_end, thread, panel, strip)

    return find_task


def _make_main_loop(
    spec: Gemm, follow_previous_kernel: DeviceFunction
) -> Callable[[Sm80Arguments, Task], Accumulators]:
    """Builds the main loop. Each stage of a team's ring holds x and then the weights."""
    tile = spec.tile
    stage_k, stage_bytes, ahead = tile.stage_k, tile.x_bytes + tile.weight_bytes, tile.stages - 1
    ring_bytes, x_bytes, panel_bytes = tile.ring_bytes, tile.x_bytes, spec.panel_bytes
    team_threads, may_start_cold = tile.consumer_threads, isinstance(tile, TeamsTile)
    find_weights, copy_weights = make_copy_weights(tile, spec.layout)
    find_x, copy_x = make_copy_x(tile, spec.gathers)
    zeros = mma.zeros(tile.acc_registers)
    multiply_stage = make_multiply_stage(spec)
    wait_for_oldest = memory.wait_for_copies(ahead - 1)

    @device
    def main_loop(arguments: Sm80Arguments, task: Task) -> Accumulators:
        weight_source = find_weights(arguments, task.work, task.thread, task.k_end)
        x_source = find_x(arguments, task.work, task.thread, task.k_end)
        x = u32(memory.shared_base() + task.team * ring_bytes)
        panel, k = u32(x + x_bytes + task.panel * panel_bytes), task.k_begin

        # `pack` has finished, so the weights need not wait for the previous kernel. If that has ended
        # too, the first products would have to wait for all of them, so then only one stage goes ahead of x.
        early = 1 if may_start_cold and arguments.gemm.starts_cold else ahead
        for i in range(ahead):
            if i < early and k + i * stage_k < task.k_end:
                copy_weights(weight_source, u32(panel + i * stage_bytes), u32(k + i * stage_k))
        follow_previous_kernel()
        for i in range(ahead):
            if k + i * stage_k < task.k_end:
                if i >= early:
                    copy_weights(weight_source, u32(panel + i * stage_bytes), u32(k + i * stage_k))
                copy_x(x_source, u32(x + i * stage_bytes), u32(k + i * stage_k))
            memory.commit_copies()

        acc, ready, free = zeros(), u32(0), u32(ahead * stage_bytes)
        while k < task.k_end:
            wait_for_oldest()
            threads.team_sync(1 + task.team, team_threads)
            later = u32(k + ahead * stage_k)
            if later < task.k_end:
                copy_weights(weight_source, u32(panel + free), later)
                copy_x(x_source, u32(x + free), later)
            memory.commit_copies()  # An empty commit keeps the oldest one always as far back.
            stage = Stage(u32(x + ready), u32(panel + ready), task.strip)
            acc = multiply_stage(acc, stage, u32(task.thread & 31))
            free, ready = ready, u32(0 if ready == ahead * stage_bytes else ready + stage_bytes)
            k = advance(k, stage_k)
        return acc

    return main_loop

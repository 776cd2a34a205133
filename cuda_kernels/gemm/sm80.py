"""The portable kernel: a block takes one tile, and every warp both copies and multiplies.

Weights are decoded in registers into the A operand of a 16-bit `mma.sync`, from any packed layout.
Copies run `stages - 1` ahead, and one barrier for each stage both publishes it and frees the one before.
"""

from typing import NamedTuple

from nvfp4.cuda_kernels.common.experts import count_token_tiles
from nvfp4.cuda_kernels.common.tile_scheduler import WorkTile, job_finder, k_range
from nvfp4.cuda_kernels.epilogue.store import column_finder, tail_filler
from nvfp4.cuda_kernels.epilogue.tile import lone_finisher, team_finisher
from nvfp4.cuda_kernels.host.specs import Gemm, Sm80Arguments, same_for_any_epilogue
from nvfp4.cuda_kernels.host.tiles.sm80 import GUESS_BYTES, Sm80Tile
from nvfp4.cuda_kernels.mainloop.load_cp_async import token_copier, weight_copier
from nvfp4.cuda_kernels.mainloop.mma_sync import stage_multiplier
from nvfp4.cuda_kernels.ptx import memory, mma, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, i32, u32, u64
from nvfp4.cuda_kernels.runtime.toolchain import has_dependent_launch


class Work(NamedTuple):
    """One thread's place in the result."""

    job: WorkTile
    team: int
    k_begin: int  # the team's part of K; empty for a team that the split leaves over
    k_end: int
    thread: int  # in the team
    panel: int  # in the tile
    strip: int


@same_for_any_epilogue
def work_finder(spec: Gemm, tile: Sm80Tile) -> DeviceFunction:
    find_job, strips, team_threads, alone = (
        job_finder(spec),
        tile.strips,
        tile.consumer_threads,
        tile.teams == 1,
    )

    @device
    def find_work(arguments: Sm80Arguments) -> Work:
        args, thread = arguments.gemm, u32(threads.thread_index() % team_threads)
        team = u32(0) if alone else threads.warp_uniform(threads.thread_index() // team_threads)
        k_begin, k_end = k_range(args.k, team, u32(1) if alone else arguments.split_k)
        panel, strip = divmod(u32((thread >> 5) * strips), u32(2))
        return Work(find_job(args, threads.cta_index()), team, k_begin, k_end, thread, panel, strip)

    return find_work


@same_for_any_epilogue
def tile_multiplier(spec: Gemm, follow_previous_kernel: DeviceFunction) -> DeviceFunction:
    """`sums = f(arguments, work)`: the main loop. A stage is x and then the weights."""
    tile = spec.tile
    stage_k, stage_bytes, ahead = tile.stage_k, tile.x_bytes + tile.weight_bytes, tile.stages - 1
    ring_bytes, x_bytes, panel_bytes = tile.ring_bytes, tile.x_bytes, spec.panel_bytes
    find_weights, copy_weights = weight_copier(tile, spec.layout)
    find_tokens, copy_tokens = token_copier(tile)
    zeros, multiply_stage = mma.zeros(tile.acc_registers), stage_multiplier(spec)
    wait_for_oldest, team_threads = memory.wait_for_copies(ahead - 1), tile.consumer_threads

    @device
    def multiply_tile(arguments: Sm80Arguments, work: Work) -> Accumulators:
        weights = find_weights(arguments, work.job, work.thread, work.k_end)
        tokens = find_tokens(arguments, work.job, work.thread, work.k_end)
        x = u32(memory.shared_base() + work.team * ring_bytes)
        panel, k = u32(x + x_bytes + work.panel * panel_bytes), work.k_begin

        for i in range(ahead):  # `pack` has finished, so weights need not wait for the previous kernel
            if k + i * stage_k < work.k_end:
                copy_weights(weights, u32(panel + i * stage_bytes), u32(k + i * stage_k))
        follow_previous_kernel()
        for i in range(ahead):
            if k + i * stage_k < work.k_end:
                copy_tokens(tokens, u32(x + i * stage_bytes), u32(k + i * stage_k))
            memory.commit_copies()

        sums, ready, free = zeros(), u32(0), u32(ahead * stage_bytes)
        while k < work.k_end:
            wait_for_oldest()
            threads.team_sync(1 + work.team, team_threads)
            later = u32(k + ahead * stage_k)
            if later < work.k_end:
                copy_weights(weights, u32(panel + free), later)
                copy_tokens(tokens, u32(x + free), later)
            memory.commit_copies()  # even if empty, so that the oldest group is always as far back
            sums = multiply_stage(sums, u32(x + ready), u32(panel + ready), work.strip, u32(work.thread & 31))
            free, ready = ready, u32(0 if ready == ahead * stage_bytes else ready + stage_bytes)
            k = advance(k, stage_k)
        return sums

    return multiply_tile


def expert_guesser(target: str) -> DeviceFunction:
    """`f(arguments)`. Memory would idle until the offsets are known, so this bets on the first experts."""
    possible = has_dependent_launch(target)

    @device
    def guess(arguments: Sm80Arguments) -> None:
        block = threads.cta_index()
        if possible and block < arguments.guesses and threads.thread_index() == 0:
            memory.prefetch_bytes(arguments.weights + u64(GUESS_BYTES) * block, GUESS_BYTES)

    return guess


def build(spec: Gemm, target: str) -> DeviceFunction:
    tile = spec.tile
    assert isinstance(tile, Sm80Tile)
    follow, guess_experts = threads.follower(target), expert_guesser(target)
    find_work = work_finder(spec, tile)
    multiply_tile = tile_multiplier(spec, threads.no_instruction if spec.grouped else follow)
    find_columns = column_finder(spec.epilogue, tile.strips, spec.grouped)
    fill_tail = tail_filler(spec, tile.threads)
    finish_alone, finish_together = lone_finisher(spec), team_finisher(spec)
    tokens, alone, grouped = tile.tokens, tile.teams == 1, spec.grouped
    columns_first = grouped and tile.acc_registers <= 16  # which hides their loads, but takes registers

    def kernel(arguments: Sm80Arguments) -> None:
        args = arguments.gemm
        if grouped:  # the grid is as large as any offsets could need
            guess_experts(arguments)
            follow()
            fill_tail(args)
            if threads.cta_index() >= count_token_tiles(args, tokens, args.token_tiles) * args.row_tiles:
                return
        work = find_work(arguments)
        job, panel, lane = work.job, work.job.panel + work.panel, work.thread & 31
        if columns_first:
            columns = find_columns(args, job, job.token, panel, work.strip, lane)
            sums = multiply_tile(arguments, work)
        else:
            sums = multiply_tile(arguments, work)
            columns = find_columns(args, job, job.token, panel, work.strip, lane)
        if alone:
            finish_alone(args, columns, sums, i32(job.token_end - job.token))
        else:
            finish_together(args, columns, sums, i32(job.token_end - job.token), work.team, arguments.split_k)

    return kernel

"""Multiplies the accumulators of `compute="fp8"` by their tokens' scales.

This comes before the rest of the epilogue, whose branches would expose the latency of each load in turn.
"""

from typing import Protocol

from nvfp4.cuda_kernels.host.specs import GemmArguments
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.mma import Accumulators, Quad, scale_tokens_of
from nvfp4.cuda_kernels.runtime.numba_glue import device, i32, static_map, u32, u64
from nvfp4.reference.arrays import ceil_div


class ScaleTokens(Protocol):
    """Scales a warp's accumulators. They begin at token `first`, and the tokens from `end` do not exist."""

    def __call__(
        self, args: GemmArguments, acc: Accumulators, first: int, end: int, lane: int
    ) -> Accumulators: ...


@device
def _load_own(i: int, address: int, tokens: int) -> float:
    return memory.load_float_if(address + u64(4 * 32 * i), 32 * i, tokens)


def make_scale_tokens(tile: Tile) -> ScaleTokens:
    """Each lane loads every 32nd scale, and hands it to the others, since few registers are free."""
    octets = tile.warp_tokens // 8

    @device
    def scale_quad(strip: int, octet: int, acc: Accumulators, even: float, odd: float) -> Quad:
        return scale_tokens_of(acc[strip * octets + octet], even, odd)

    scale_strips = static_map(tile.strips, scale_quad)

    @device
    def scale_octet(octet: int, acc: Accumulators, own: tuple[float, ...], lane: int) -> Accumulators:
        scales, source = own[octet // 4], 8 * (octet % 4) + 2 * (lane & 3)
        even, odd = threads.float_from_lane(scales, source), threads.float_from_lane(scales, source + 1)
        return scale_strips(octet, acc, even, odd)

    @device
    def by_strip(i: int, by_octet: tuple[Accumulators, ...]) -> Quad:
        return by_octet[i % octets][i // octets]

    load_own = static_map(ceil_div(tile.warp_tokens, 32), _load_own)
    scale_octets, reorder = static_map(octets, scale_octet), static_map(tile.strips * octets, by_strip)

    @device
    def scale_tokens(args: GemmArguments, acc: Accumulators, first: int, end: int, lane: int) -> Accumulators:
        token = u32(first + lane)
        own = load_own(args.token_scales + u64(4) * u64(token), i32(end - token))
        return reorder(scale_octets(acc, own, lane))

    return scale_tokens

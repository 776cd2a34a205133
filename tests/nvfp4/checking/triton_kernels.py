"""Kernels as a Triton user writes them. Each product is a @ b.T, in float32."""

import triton
import triton.language as tl


@triton.jit
def _tile(pointer, rows, columns, width):
    return pointer + rows[:, None] * width + columns[None, :]


@triton.jit
def scaled(a, a_scales, b, b_scales, out, N, K, BLOCK: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = 128 * tl.program_id(0) + tl.arange(0, 128), BN * tl.program_id(1) + tl.arange(0, BN)
    acc = tl.zeros((128, BN), tl.float32)
    for k in range(0, K, BK):
        pairs, blocks = k // 2 + tl.arange(0, BK // 2), k // BLOCK + tl.arange(0, BK // BLOCK)
        x, x_scales = (
            tl.load(_tile(a, rows, pairs, K // 2)),
            tl.load(_tile(a_scales, rows, blocks, K // BLOCK)),
        )
        w = tl.load(_tile(b, columns, pairs, K // 2))
        w_scales = tl.load(_tile(b_scales, columns, blocks, K // BLOCK))
        acc = tl.dot_scaled(x, x_scales, "e2m1", w.T, w_scales, "e2m1", acc)
    tl.store(_tile(out, rows, columns, N), acc)


@triton.jit
def _swizzled_scales(descriptor, tile, k, BLOCK: tl.constexpr, BK: tl.constexpr):
    """The descriptor's shape is [1, rows / 128, blocks / 4, 2, 256]."""
    loaded = descriptor.load([0, tile, k // BLOCK // 4, 0, 0]).reshape(BK // BLOCK // 4, 32, 4, 4)
    return loaded.trans(2, 1, 0, 3).reshape(128, BK // BLOCK)


@triton.jit
def scaled_tma(a, a_scales, b, b_scales, out, K, BLOCK: tl.constexpr, BK: tl.constexpr):
    m, n = tl.program_id(0), tl.program_id(1)
    acc = tl.zeros((128, 128), tl.float32)
    for k in range(0, K, BK):
        x, w = a.load([128 * m, k // 2]), b.load([128 * n, k // 2])
        x_scales = _swizzled_scales(a_scales, m, k, BLOCK, BK)
        w_scales = _swizzled_scales(b_scales, n, k, BLOCK, BK)
        acc = tl.dot_scaled(x, x_scales, "e2m1", w.T, w_scales, "e2m1", acc)
    out.store([128 * m, 128 * n], acc)


@triton.jit
def matmul(a, b, out, M, N, K, a_m, a_k, b_n, b_k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = BM * tl.program_id(0) + tl.arange(0, BM), BN * tl.program_id(1) + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        x = tl.load(a + rows[:, None] * a_m + k[None, :] * a_k, (rows[:, None] < M) & (k[None, :] < K), 0)
        w = tl.load(b + k[:, None] * b_k + columns[None, :] * b_n, (k[:, None] < K) & (columns < N), 0)
        acc = tl.dot(x, w, acc)
    tl.store(_tile(out, rows, columns, N), acc, (rows[:, None] < M) & (columns < N))


@triton.jit
def persistent(a, b, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, SPECIALIZE: tl.constexpr):
    """It makes its own tensor maps, and its warps may have roles."""
    left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [BM, 64])
    right = tl.make_tensor_descriptor(b, [N, K], [K, 1], [BN, 64])
    result = tl.make_tensor_descriptor(out, [M, N], [N, 1], [BM, BN])
    across = tl.cdiv(N, BN)
    tiles = tl.cdiv(M, BM) * across
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), warp_specialize=SPECIALIZE):
        row, column = tile // across * BM, tile % across * BN
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, 64):
            acc = tl.dot(left.load([row, k]), right.load([column, k]).T, acc)
        result.store([row, column], acc)


@triton.jit
def chained(a, b, c, out):
    """Returns (a @ b.T) @ c.T, as attention does. The first product is A of the second."""
    rows, k = tl.arange(0, 128), tl.arange(0, 64)
    first = tl.dot(tl.load(_tile(a, rows, k, 64)), tl.load(_tile(b, k, k, 64)).T)
    tl.store(_tile(out, rows, k, 64), tl.dot(first.to(tl.bfloat16), tl.load(_tile(c, k, k, 64)).T))


@triton.jit
def fp8_product(a, b, out, K: tl.constexpr):
    """Returns a @ b.T for 64 rows of each. If `a` is not E4M3, it reaches the tensor core in registers."""
    rows, k = tl.arange(0, 64), tl.arange(0, K)
    left, right = tl.load(_tile(a, rows, k, K)).to(tl.float8e4nv), tl.load(_tile(b, rows, k, K))
    tl.store(_tile(out, rows, rows, 64), tl.dot(left, right.T))


@triton.jit
def fp8_transposed(a, b, out):
    """Returns (a.T @ b).T in E4M3, so that bytes are transposed on their way in and on their way out."""
    out.store([0, 0], tl.dot(a.load([0, 0]).T, b.load([0, 0])).T.to(tl.float8e4nv))


@triton.jit
def split_k(a, b, out):
    """Each CTA multiplies 64 values of K, and adds its product to `out` with a TMA store."""
    k = 64 * tl.program_id(0)
    out.atomic_add([0, 0], tl.dot(a.load([0, k]), b.load([0, k]).T))


@triton.jit
def routed(x, w, out, sources, targets):
    """Multiplies the rows of x that `sources` names, and stores them to the rows that `targets` names."""
    rows = tl.arange(0, 64)
    out.scatter(tl.dot(x.gather(tl.load(sources + rows), 0), w.load([0, 0]).T), tl.load(targets + rows), 0)


@triton.jit
def grouped(table):
    """Each CTA multiplies the 64 x 64 matrices whose addresses are in its row of the table."""
    row, i = table + 3 * tl.program_id(0), tl.arange(0, 64)
    a, b = tl.load(row).to(tl.pointer_type(tl.bfloat16)), tl.load(row + 1).to(tl.pointer_type(tl.bfloat16))
    out = tl.load(row + 2).to(tl.pointer_type(tl.float32))
    tl.store(_tile(out, i, i, 64), tl.dot(tl.load(_tile(a, i, i, 64)), tl.load(_tile(b, i, i, 64)).T))


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(x + places, columns < width, -float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + places, powers / tl.sum(powers), columns < width)

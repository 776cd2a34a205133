"""Other people's kernels, right and wrong. They share no arithmetic or addressing with `explain`."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

import nvfp4
from nvfp4 import QuantizedTensor

F32 = np.float32


def to(dtype):
    return lambda values: np.asarray(values, F32).astype(dtype).astype(F32)


def decoded(operand):
    """Values, and the factor that their sums need."""
    if not isinstance(operand, QuantizedTensor):
        return to("float16" if operand.dtype == np.float16 else "bfloat16")(operand), F32(1)
    scale = operand.global_scale
    values = nvfp4.dequantize(replace(operand, global_scale=1.0))
    return values, scale if operand.global_kind == "multiply" else 1 / scale


def blas(x, w):
    (left, a), (right, b) = decoded(x), decoded(w)
    return left @ right.T * (a * b)


def backwards(x, w):
    (left, a), (right, b) = decoded(x), decoded(w)
    return np.cumsum((left[:, None] * right)[..., ::-1], -1, dtype=F32)[..., -1] * a * b


def dequantizing(dtype):
    def product(x, w):
        left, right = (nvfp4.dequantize(q) if isinstance(q, QuantizedTensor) else q for q in (x, w))
        return (to(dtype)(left) if left.itemsize > 2 else F32(left)) @ to(dtype)(right).T

    return product


def logistic(z, keep):
    return keep(1 / (1 + np.exp(-z)))


def stepwise(z, keep):
    return keep(1 / keep(1 + keep(np.exp(-z))))


def fast_exp(z, keep):
    return 1 / (1 + np.exp2(z * F32(-1.442695)) * (1 + F32(2**-22) * np.cos(1000 * z)))


def fast_tanh(z, keep):
    return F32(0.5) + F32(0.5) * np.tanh(z / 2) * (1 + F32(2**-11) * np.cos(1000 * z))


def kernel(
    x,
    gate,
    up=None,
    *,
    bias=None,
    limit=None,
    alpha=1,
    beta=0,
    expert_offsets=None,
    out_dtype="float32",
    product=blas,
    sigmoid=logistic,
    between="float32",
    clamps=None,
):
    """`between` is what each step is rounded to, and `clamps` replaces the limit's (gate, -up, up)."""
    weights, keep = [gate] if up is None else [gate, up], to(between)
    biases = [bias] if up is None else bias or [None, None]
    with np.errstate(all="ignore"):
        sums = []
        for w, b in zip(weights, biases, strict=True):
            y = np.zeros((x.shape[0], w.shape[-2]), F32)
            for e, (begin, end) in enumerate(pairwise([0, *np.ravel(ends(x, expert_offsets))])):
                part = product(rows_of(x, e, slice(begin, end)), w if expert_offsets is None else w[e])
                y[begin:end] = keep(part) if b is None else keep(keep(part) + np.atleast_2d(F32(b))[e])
            sums.append(y)
        if up is None:
            return sums[0].astype(out_dtype)
        top, least, most = F32(clamps or [limit or np.inf] * 3)
        a, u = np.minimum(sums[0], top), keep(np.clip(sums[1], -least, most) + F32(beta))
        return keep(keep(a * sigmoid(keep(F32(alpha) * a), keep)) * u).astype(out_dtype)


def ends(x, offsets):
    return x.shape[0] if offsets is None else offsets


def rows_of(x, expert, rows):
    if not isinstance(x, QuantizedTensor):
        return x[rows]
    scale = x.global_scale[expert] if x.global_scale.ndim else x.global_scale
    return replace(x, codes=x.codes[rows], scales=x.scales[rows], global_scale=scale, expert_offsets=None)


def with_global(q, source):
    return replace(q, global_scale=source.global_scale, global_kind=source.global_kind)


def inverted(q):
    return replace(q, global_scale=1 / q.global_scale)


def nibbles_swapped(q):
    return replace(q, codes=q.codes << 4 | q.codes >> 4)


def halves_in_bytes(q):
    """GGUF's order, read as ours."""
    codes = np.stack([q.codes & 15, q.codes >> 4], -1).reshape(*q.codes.shape[:-1], -1, 16)
    return replace(q, codes=(codes[..., :8] | codes[..., 8:] << 4).reshape(q.codes.shape))


def with_scales(alter):
    """`alter` acts on each matrix of scales."""

    def plant(q):
        matrices = [alter(scales) for scales in q.scales.reshape(-1, *q.scales.shape[-2:])]
        return replace(q, scales=np.reshape(matrices, q.scales.shape))

    return plant


def tiled_offsets(shape, height):
    r, c = np.indices(shape)
    tile = r // height * -(-shape[1] // 4) + c // 4
    return tile * height * 4 + (r % 32 * 16 + r % 128 // 32 * 4 if height == 128 else r % 8 * 4) + c % 4


def swizzled_as_linear(height):
    def alter(scales):
        offsets = tiled_offsets(scales.shape, height)
        memory = np.zeros(offsets.max() + 1, scales.dtype)
        memory[offsets] = scales
        return memory[: scales.size].reshape(scales.shape)

    return with_scales(alter)


def linear_as_swizzled(height):
    """Past the end it finds other scales."""
    return with_scales(lambda scales: scales.take(tiled_offsets(scales.shape, height), mode="wrap"))


def blocks_from(index):
    return with_scales(lambda scales: scales[:, index(np.arange(scales.shape[1]))])


def summing_only(kept):
    def product(x, w):
        (left, a), (right, b) = decoded(x), decoded(w)
        k = kept(left.shape[1])
        return left[:, :k] @ right[:, :k].T * (a * b)

    return product


def in_weights(alter):
    return lambda x, *weights, **options: kernel(x, *map(alter, weights), **options)


def in_x(alter):
    return lambda x, *weights, **options: kernel(alter(x), *weights, **options)


def in_all(alter):
    return lambda *operands, **options: kernel(*map(alter, operands), **options)


def in_pair(alter):
    return lambda x, gate, up, **options: kernel(x, *alter(gate, up), **options)


def keeping(kept):
    return partial(kernel, product=summing_only(kept))

"""The custom ops that backward passes run. Each decodes one matrix at a time, and multiplies with torch.

A block's scales run along K, which a backward product does not sum over, so the forward kernels cannot serve.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import nvfp4
from nvfp4 import PackedWeights
from nvfp4._api.quantize import expand
from nvfp4._core.interop import adopt
from nvfp4.reference.experts import expert_rows
from nvfp4.torch._activations import TORCH_ACTIVATIONS
from nvfp4.torch._handles import weights_of


def through_weights(grads: Sequence[Tensor], w: PackedWeights, offsets: Tensor | None = None) -> Tensor:
    """Returns the sum of `grad @ weight` over the one or two weights. Rows that no expert has get zeros."""
    (n, k), first = w.shape[-2:], grads[0]
    if w._expands:
        result = first.contiguous().matmul(expand(w, 0, first))
        if w.paired:
            result.view(-1, k).addmm_(grads[1].reshape(-1, n), expand(w, 1, first))
        return result
    grads = [grad.reshape(-1, n) for grad in grads]
    result = first.new_zeros(len(grads[0]), k)
    groups = [slice(0, len(result))] if offsets is None else expert_rows(offsets, tuple(result.shape))
    for grad, q in zip(grads, w._unpack(adopt(result, "grad")[1]), strict=True):
        for expert, rows in enumerate(groups):
            if rows.start < rows.stop:
                result[rows].addmm_(
                    grad[rows], nvfp4.dequantize(q if offsets is None else q[expert], grad.dtype)
                )
    return result.view(*first.shape[:-1], k)


def _through_activation(
    grad: Tensor, x: Tensor, w: PackedWeights, offsets: Tensor | None, activation: str, **gating: Any
) -> Sequence[Tensor]:
    """Returns the gradients of an activation's inputs. It computes them again, as they are not stored."""
    options = {"expert_offsets": offsets, "out_dtype": grad.dtype}
    inputs = nvfp4.gate_up(x, w, **options) if w.paired else [nvfp4.gemm(x, w, **options)]
    return TORCH_ACTIVATIONS[activation].grads(grad.reshape(inputs[0].shape), *inputs, **gating)


@torch.library.custom_op("nvfp4::operation_backward", mutates_args=())
def operation_backward(
    grads: Sequence[Tensor],
    w: Tensor,
    k: int,
    offsets: Tensor | None,
    x: Tensor | None = None,
    activation: str | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Tensor:
    """Returns the gradient of x [..., k] for one GEMM. x itself is needed only if there is an activation."""
    weights = weights_of(w, grads[0].shape[-1], grads[0])
    if activation is not None:
        grads = _through_activation(
            grads[0], x, weights, offsets, activation, limit=limit, alpha=alpha, beta=beta
        )
    return through_weights(grads, weights, offsets)


operation_backward.register_fake(lambda grads, w, k, *_: grads[0].new_empty((*grads[0].shape[:-1], k)))


@torch.library.custom_op("nvfp4::moe_backward", mutates_args=())
def moe_backward(
    grad: Tensor,
    x: Tensor,
    w_gate_up: Tensor,
    hidden: int,
    w_down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str,
    limit: float | None,
    alpha: float,
    beta: float,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and of `topk_weights`, in float32."""
    first, second = weights_of(w_gate_up, hidden, x), weights_of(w_down, grad.shape[-1], x)
    options: dict[str, Any] = {"activation": activation, "limit": limit, "alpha": alpha, "beta": beta}
    ids, k = topk_ids.flatten().to(x.device), x.shape[-1]
    (slots,) = torch.nonzero((ids >= 0) & (ids < first.shape[0]), as_tuple=True)
    slots = slots[ids[slots].argsort(stable=True)]
    offsets = ids[slots].bincount(minlength=first.shape[0]).cumsum(0).int()
    tokens = slots // topk_ids.shape[-1]
    rows, grads = x.reshape(-1, k)[tokens], grad.reshape(-1, grad.shape[-1])[tokens]

    for_weights = x.new_zeros(len(ids), dtype=torch.float32)
    results = nvfp4.mlp(rows, first, second, expert_offsets=offsets, out_dtype=torch.float32, **options)
    for_weights[slots] = (results * grads).sum(-1)

    grads = (grads * topk_weights.flatten().to(x.device)[slots, None]).to(grad.dtype)
    for_hidden = through_weights([grads], second, offsets)
    # Each choice has a row of its own, since `index_add_` would sum a token's in any order on a GPU.
    for_x = grad.new_zeros(len(ids), k)
    for_x[slots] = through_weights(
        _through_activation(for_hidden, rows, first, offsets, **options), first, offsets
    )
    return for_x.view(*topk_ids.shape, k).sum(-2, dtype=torch.float32), for_weights.view(topk_ids.shape)


@moe_backward.register_fake
def _(
    grad: Tensor, x: Tensor, w1: Tensor, hidden: int, w2: Tensor, ids: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(shape, dtype=torch.float32) for shape in (x.shape, ids.shape))


@torch.library.custom_op("nvfp4::no_backward", mutates_args=())
def no_backward(grad: Tensor, why: str) -> Tensor:
    """Fails when it runs. Failing when it is traced would stop a compiled forward outside `no_grad` too."""
    raise RuntimeError(why)


no_backward.register_fake(lambda grad, why: grad.new_empty(()))

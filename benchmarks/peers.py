"""Computes the layer with other libraries: one GEMM over gate and up stacked, then an activation kernel.

Each peer maps x to a list of calls, one for each of its copies of the weights.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda as tl_cuda

import nvfp4
from benchmarks import schedules
from benchmarks.harness import Call, copies

Peer = Callable[[torch.Tensor], list[Call]]
Layer = Callable[[torch.Tensor], Any]  # one copy of some weights, which takes any x

HAS_QUACK = importlib.util.find_spec("quack") is not None


@triton.jit
def _gate(stacked, result, n: tl.constexpr, width: tl.constexpr, early: tl.constexpr):  # noqa: ANN001, ANN202
    if early:
        tl_cuda.gdc_launch_dependents()
        tl_cuda.gdc_wait()
    token = tl.program_id(1)
    columns = tl.program_id(0) * width + tl.arange(0, width)
    row = stacked + token * 2 * n
    inside = columns < n
    gate = tl.load(row + columns, inside).to(tl.float32)
    up = tl.load(row + n + columns, inside).to(tl.float32)
    tl.store(result + token * n + columns, tl.sigmoid(gate) * gate * up, inside)


def then_activation(gemm: Callable[[], Any], dependent_launch: bool = False) -> torch.Tensor:
    stacked = gemm()
    width = 1024
    m, n = len(stacked), stacked.shape[1] // 2
    result = stacked.new_empty(m, n)
    _gate[triton.cdiv(n, width), m](stacked, result, n, width, dependent_launch, launch_pdl=dependent_launch)
    return result


def stacked(gate: nvfp4.QuantizedTensor, up: nvfp4.QuantizedTensor) -> nvfp4.QuantizedTensor:
    codes, scales = torch.cat([gate.codes, up.codes], -2), torch.cat([gate.scales, up.scales], -2)
    return nvfp4.QuantizedTensor(codes, scales, gate.global_scale, format=gate.format)


def _nbytes(q: nvfp4.QuantizedTensor) -> int:
    return q.codes.nbytes + q.scales.nbytes


def cublas_projections(q: nvfp4.QuantizedTensor) -> list[Layer]:
    return [partial(torch.mm, mat2=nvfp4.dequantize(q, "bfloat16").T) for _ in copies(4 * q.codes.nbytes)]


def cublas_gemm(q: nvfp4.QuantizedTensor) -> Peer:
    """Returns a peer that runs only cuBLAS's bfloat16 GEMM, with no activation."""
    layers = cublas_projections(q)
    return lambda x: [partial(layer, x) for layer in layers]


def cublas_bf16(q: nvfp4.QuantizedTensor) -> Peer:
    gemms = cublas_gemm(q)
    return lambda x: [partial(then_activation, gemm) for gemm in gemms(x)]


def cublas_fp8(q: nvfp4.QuantizedTensor) -> Peer:
    """Returns a peer whose weights and x are both FP8 beforehand, each with one scale."""

    def as_fp8(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scale = values.abs().max().float() / 448
        return (values.float() / scale).to(torch.float8_e4m3fn), scale

    weights, weight_scale = as_fp8(nvfp4.dequantize(q, "bfloat16"))
    stored = [weights.clone() for _ in copies(weights.nbytes)]

    def calls(x: torch.Tensor) -> list[Call]:
        codes, scale = as_fp8(x)
        gemm = partial(torch._scaled_mm, out_dtype=x.dtype, use_fast_accum=True)
        return [partial(then_activation, partial(gemm, codes, w.T, scale, weight_scale)) for w in stored]

    return calls


def quack_projections(q: nvfp4.QuantizedTensor) -> list[Layer]:
    from quack.gemm_w4 import gemm_w4a16, prepare_w4_weight

    def load() -> Layer:
        blob, scales = prepare_w4_weight(q.codes, q.scales.view(torch.float8_e4m3fn), "nvfp4")
        global_scale = float(q.global_scale)
        return lambda x: gemm_w4a16(x, blob, scales, tensor_scale=global_scale, wformat="nvfp4")

    return [load() for _ in copies(_nbytes(q))]


def quack(q: nvfp4.QuantizedTensor) -> Peer:
    """Returns a peer that runs QuACK's own choice of tile, with dependent launch for both kernels."""
    layers = quack_projections(q)
    return lambda x: [partial(then_activation, partial(layer, x), True) for layer in layers]


def dequantize_cublas(q: nvfp4.QuantizedTensor) -> Peer:
    """Returns a peer that expands the weights into a scratch matrix on every call, and then runs cuBLAS."""
    stored = [
        nvfp4.QuantizedTensor(q.codes.clone(), q.scales.clone(), q.global_scale) for _ in copies(_nbytes(q))
    ]

    def gemm(x: torch.Tensor, weight: nvfp4.QuantizedTensor) -> torch.Tensor:
        return x @ nvfp4.dequantize(weight, "bfloat16").T

    return lambda x: [partial(then_activation, partial(gemm, x, weight)) for weight in stored]


def bitsandbytes_nf4(q: nvfp4.QuantizedTensor) -> Peer:
    """Returns a peer that runs bitsandbytes on the same NF4 bytes."""
    from bitsandbytes import matmul_4bit
    from bitsandbytes.functional import QuantState, get_4bit_type

    def load() -> Callable[[torch.Tensor], torch.Tensor]:
        absmax = q.scales.flatten().clone()
        codebook = get_4bit_type("nf4", "cuda")
        state = QuantState(absmax, torch.Size(q.shape), codebook, 64, "nf4", torch.bfloat16)
        return partial(matmul_4bit, B=q.codes.reshape(-1, 1).clone(), quant_state=state)

    layers = [load() for _ in copies(_nbytes(q))]
    return lambda x: [partial(then_activation, partial(layer, x)) for layer in layers]


def humming_layer(q: nvfp4.QuantizedTensor) -> Any:
    from humming.layer import HummingLayer

    scheme = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    experts = q.shape[0] if len(q.shape) == 3 else None
    with torch.device("cuda"):
        layer = HummingLayer(*q.shape[-2:], scheme, num_experts=experts, torch_dtype=torch.bfloat16)
    layer.weight.data.view(torch.uint8).copy_(q.codes)
    layer.weight_scale.data.view(torch.uint8).copy_(q.scales)
    layer.weight_scale_2.data.fill_(float(q.global_scale))
    layer.transform()
    return layer


def humming_layers(q: nvfp4.QuantizedTensor) -> list[Any]:
    return [humming_layer(q) for _ in copies(_nbytes(q))]


def humming_projections(q: nvfp4.QuantizedTensor) -> list[Layer]:
    """Returns layers that take the best known schedule for each M."""

    def project(layer: Any, x: torch.Tensor) -> Any:
        return layer(x, **schedules.options(schedules.best_known(layer, len(x))))

    return [partial(project, layer) for layer in humming_layers(q)]


def humming_experts(q: nvfp4.QuantizedTensor) -> Callable[[str, torch.Tensor, torch.Tensor], list[Call]]:
    """Returns `f(kind, x, topk_ids)`, which makes the calls of Humming's experts with its default schedules.

    For the kind "grouped_contiguous", the rows of x must be sorted by expert.
    """
    from humming.testing.data import generate_moe_tensors

    layers = humming_layers(q)

    def calls(kind: str, x: torch.Tensor, ids: torch.Tensor) -> list[Call]:
        schedule = schedules.default(layers[0], ids.numel(), kind)
        _, layout, order, owners, padded = generate_moe_tensors(
            ids, q.shape[0], kind, schedule["block_shape"][0]
        )
        options = {
            "expert_layout": layout,
            "sorted_ids": order,
            "expert_ids": owners,
            "num_tokens_padded": padded,
            "top_k": ids.shape[1] if kind == "indexed" else 1,
            "valid_shape_m": ids.numel(),
            **schedules.options(schedule, kind),
        }
        return [partial(then_activation, partial(layer, x, **options)) for layer in layers]

    return calls


def tuned_humming(q: nvfp4.QuantizedTensor) -> Peer:
    """Returns a peer that runs Humming's best known schedule, with dependent launch for both kernels."""
    layers = humming_layers(q)

    def calls(x: torch.Tensor) -> list[Call]:
        options = schedules.options(schedules.best_known(layers[0], len(x)))
        return [partial(then_activation, partial(layer, x, **options), True) for layer in layers]

    return calls

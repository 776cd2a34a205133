"""Other ways to compute the layer: one GEMM over gate and up stacked, then an activation kernel.

Each peer maps x to a list of calls, one for each of its copies of the weights.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda as tl_cuda

import nvfp4
from benchmarks.harness import Call, copies

Peer = Callable[[torch.Tensor], list[Call]]

# Schedules that beat Humming's defaults in a search on an H100, by K and then M.
_HUMMING_FIELDS = (
    "mma_type",
    "block_shape",
    "warp_shape",
    "num_stages",
    "num_ctas_per_sm",
    "use_stream_k",
    "use_tma",
)
_HUMMING_SCHEDULES: dict[int, dict[int, tuple[Any, ...]]] = {
    1536: {
        1: ("mma", (8, 64, 256), (8, 32, 64), 6, 3, False, False),
        16: ("mma", (16, 64, 256), (16, 64, 64), 4, 3, False, True),
    },
    4096: {
        1: ("mma", (8, 128, 128), (8, 32, 64), 4, 2, False, False),
        16: ("mma", (16, 128, 128), (16, 64, 32), 4, 2, False, False),
        64: ("wgmma", (64, 256, 128), (64, 64, 64), 4, 1, False, True),
        128: ("wgmma", (128, 256, 64), (128, 32, 64), 4, 1, False, True),
        256: ("wgmma", (128, 256, 64), (128, 32, 64), 4, 1, True, True),
    },
    8192: {
        16: ("mma", (16, 256, 64), (16, 64, 32), 4, 2, True, False),
        64: ("wgmma", (64, 256, 64), (64, 64, 64), 4, 2, True, True),
        128: ("wgmma", (128, 256, 64), (128, 32, 64), 4, 1, True, True),
    },
}


@triton.jit
def _gate(stacked, result, n: tl.constexpr, width: tl.constexpr, early: tl.constexpr):  # noqa: ANN001, ANN202
    if early:
        tl_cuda.gdc_launch_dependents()
        tl_cuda.gdc_wait()
    token, columns = tl.program_id(1), tl.program_id(0) * width + tl.arange(0, width)
    row, inside = stacked + token * 2 * n, columns < n
    gate = tl.load(row + columns, inside).to(tl.float32)
    up = tl.load(row + n + columns, inside).to(tl.float32)
    tl.store(result + token * n + columns, tl.sigmoid(gate) * gate * up, inside)


def _then_activation(product: Callable[[], torch.Tensor], dependent_launch: bool = False) -> torch.Tensor:
    stacked, width = product(), 1024
    m, n = len(stacked), stacked.shape[1] // 2
    result = stacked.new_empty(m, n)
    _gate[triton.cdiv(n, width), m](stacked, result, n, width, dependent_launch, launch_pdl=dependent_launch)
    return result


def stacked(gate: nvfp4.QuantizedTensor, up: nvfp4.QuantizedTensor) -> nvfp4.QuantizedTensor:
    codes, scales = torch.cat([gate.codes, up.codes], -2), torch.cat([gate.scales, up.scales], -2)
    return nvfp4.QuantizedTensor(codes, scales, gate.global_scale, format=gate.format)


def _nbytes(q: nvfp4.QuantizedTensor) -> int:
    return q.codes.nbytes + q.scales.nbytes


def cublas_bf16(q: nvfp4.QuantizedTensor) -> Peer:
    dense = [nvfp4.dequantize(q, "bfloat16") for _ in copies(4 * q.codes.nbytes)]
    return lambda x: [partial(_then_activation, partial(torch.mm, x, weight.T)) for weight in dense]


def dequantize_cublas(q: nvfp4.QuantizedTensor) -> Peer:
    """Expands the weights into a scratch matrix on every call."""
    stored = [
        nvfp4.QuantizedTensor(q.codes.clone(), q.scales.clone(), q.global_scale) for _ in copies(_nbytes(q))
    ]

    def product(x: torch.Tensor, weight: nvfp4.QuantizedTensor) -> torch.Tensor:
        return x @ nvfp4.dequantize(weight, "bfloat16").T

    return lambda x: [partial(_then_activation, partial(product, x, weight)) for weight in stored]


def bitsandbytes_nf4(q: nvfp4.QuantizedTensor) -> Peer:
    """On the same bytes."""
    from bitsandbytes import matmul_4bit
    from bitsandbytes.functional import QuantState, get_4bit_type

    def load() -> Callable[[torch.Tensor], torch.Tensor]:
        absmax, codebook = q.scales.flatten().clone(), get_4bit_type("nf4", "cuda")
        state = QuantState(absmax, torch.Size(q.shape), codebook, 64, "nf4", torch.bfloat16)
        return partial(matmul_4bit, B=q.codes.reshape(-1, 1).clone(), quant_state=state)

    layers = [load() for _ in copies(_nbytes(q))]
    return lambda x: [partial(_then_activation, partial(layer, x)) for layer in layers]


def _humming_layers(q: nvfp4.QuantizedTensor) -> list[Any]:
    from humming.layer import HummingLayer

    def load() -> Any:
        scheme, experts = (
            {"quant_method": "modelopt", "quant_algo": "nvfp4"},
            q.shape[0] if len(q.shape) == 3 else None,
        )
        with torch.device("cuda"):
            layer = HummingLayer(*q.shape[-2:], scheme, num_experts=experts, torch_dtype=torch.bfloat16)
        layer.weight.data.view(torch.uint8).copy_(q.codes)
        layer.weight_scale.data.view(torch.uint8).copy_(q.scales)
        layer.weight_scale_2.data.fill_(float(q.global_scale))
        layer.transform()
        return layer

    return [load() for _ in copies(_nbytes(q))]


def humming_experts(q: nvfp4.QuantizedTensor) -> Callable[[str, torch.Tensor, torch.Tensor], list[Call]]:
    """`f(kind, x, topk_ids)`, with its default schedules. x is sorted for "grouped_contiguous"."""
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    layers = _humming_layers(q)

    def calls(kind: str, x: torch.Tensor, ids: torch.Tensor) -> list[Call]:
        rows, defaults = ids.numel(), get_heuristics_config(layers[0].humming_config, gemm_type=kind)
        schedule = next(dict(found) for above, up_to, found in defaults if above < rows <= up_to)
        _, layout, order, owners, padded = generate_moe_tensors(
            ids, q.shape[0], kind, schedule["block_shape"][0]
        )
        options = {
            "expert_layout": layout,
            "sorted_ids": order,
            "expert_ids": owners,
            "num_tokens_padded": padded,
            "top_k": ids.shape[1] if kind == "indexed" else 1,
            "valid_shape_m": rows,
            "compute_config": json.dumps({"gemm_type": kind}),
            "tuning_config": json.dumps([[rows - 1, rows, schedule]]),
        }
        return [partial(_then_activation, partial(layer, x, **options)) for layer in layers]

    return calls


def tuned_humming(q: nvfp4.QuantizedTensor) -> Peer:
    """With dependent launch for both kernels, and the best known schedule."""
    from humming.tune import get_heuristics_config

    layers = _humming_layers(q)
    defaults = get_heuristics_config(layers[0].humming_config, gemm_type="dense")

    def calls(x: torch.Tensor) -> list[Call]:
        m, k = x.shape
        schedule = next(dict(found) for above, up_to, found in defaults if above < m <= up_to) | {
            "use_pdl": True
        }
        if better := _HUMMING_SCHEDULES.get(k, {}).get(m):
            schedule |= dict(zip(_HUMMING_FIELDS, better, strict=True))
            schedule |= {"use_warp_spec": schedule["use_tma"], "evict_weights_first": True}
        tuning = json.dumps([[m - 1, m, schedule]])
        return [partial(_then_activation, partial(layer, x, tuning_config=tuning), True) for layer in layers]

    return calls

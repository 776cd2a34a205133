"""Compiles the benchmarks' kernels on all cores, into the disk caches of nvfp4, Humming and Triton.

It is optional: a benchmark compiles what it lacks, but one kernel at a time. Humming's cache is tied to the
installed copy of its headers, so run this where the benchmarks will run.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import torch

import nvfp4
from benchmarks import activations, down, experts, peers, quantizer, schedules, streaming, sweep
from benchmarks.harness import LAYERS, TOKENS, gaussian, random_weights

_BENCHMARKS = ("dense", "down", "sweep", "experts", "activations", "streaming", "quantizer")
_PROCESSES = 8  # Each holds a CUDA context and a layer or two.

Task = Callable[[], object]


def _fused_cases(options: argparse.Namespace) -> dict[tuple[int, int], set[int]]:
    """Returns the values of M, keyed by K and N, at which the fused call is timed against Humming."""
    cases = {shape: set(TOKENS) for shape in LAYERS.values()} if "dense" in options.benchmarks else {}
    for layer in options.layers if "sweep" in options.benchmarks else ():
        cases.setdefault(sweep.shape_of(layer), set()).update(sweep.TOKENS)
    return cases


def _humming_kernels(options: argparse.Namespace) -> Iterator[tuple[Any, schedules.Schedule, str]]:
    def layer_of(*shape: int) -> Any:
        *rows, k = shape
        codes, scales = (torch.zeros(*rows, k // step, dtype=torch.uint8, device="cuda") for step in (2, 16))
        return peers.humming_layer(nvfp4.QuantizedTensor(codes, scales, 1.0))

    if "down" in options.benchmarks:
        layer = layer_of(down.N, down.K)
        for m in down.TOKENS:
            yield from ((layer, each, "dense") for each in schedules.narrow_candidates(layer, m).values())
    for (k, n), tokens in _fused_cases(options).items():
        layer = layer_of(2 * n, k)
        yield from ((layer, schedules.best_known(layer, m), "dense") for m in tokens)
    for name in options.models if "experts" in options.benchmarks else ():
        model = experts.MODELS[name]
        layer = layer_of(model.experts, 2 * model.n, model.k)
        for (m, _), kind in product(experts.CASES[name], ("grouped_contiguous", "indexed")):
            yield layer, schedules.default(layer, m * model.top_k, kind), kind


def _compile_humming(options: argparse.Namespace) -> dict[str, Future[Any]]:
    """Compiles Humming's kernels. Threads are enough, since it hands each kernel to a compiler process."""
    from humming.kernel.humming import HummingKernel

    device = torch.cuda.current_device()
    started = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for layer, schedule, kind in _humming_kernels(options):
            chosen = schedules.options(schedule, kind)
            name = f"Humming {kind}, K = {layer.shape_k}, N = {layer.shape_n}, {chosen['tuning_config']}"
            if name not in started:
                compile_one = partial(HummingKernel.prepare_kernels, layer.humming_config.to_str(), **chosen)
                started[name] = pool.submit(compile_one, device=device)
    return started


def _gemms(options: argparse.Namespace, share: int) -> None:
    """Runs one process's share of our distinct GEMM kernels, which every process lists in the same order."""
    cases = [
        ("gate_up_swiglu", shape, tokens, ["bfloat16"]) for shape, tokens in _fused_cases(options).items()
    ]
    if "down" in options.benchmarks:
        cases.append(("gemm", (down.K, down.N), set(down.TOKENS), ["bfloat16"]))
    for name, tokens, types in (
        ("activations", activations.TOKENS, list(activations.TYPES)),
        ("streaming", streaming.TOKENS, ["bfloat16"]),
    ):
        if name in options.benchmarks:
            cases += [("gate_up_swiglu", shape, set(tokens), types) for shape in LAYERS.values()]
    kernels: dict[object, Task] = {}
    for op, (k, n), sizes, types in cases:
        w = nvfp4.pack(*random_weights(n, k, 1 if op == "gemm" else 2))
        for m, name in product(sorted(sizes), types):
            x = activations.TYPES[name](gaussian(m, k))
            plan = nvfp4.plan(x, w, out_dtype="bfloat16")
            key = op, name, plan.kernel, plan.tile, plan.split_k > 1
            kernels.setdefault(key, partial(getattr(nvfp4, op), x, w, out_dtype="bfloat16"))
    for call in list(kernels.values())[share::_PROCESSES]:
        call()
    torch.cuda.synchronize()


def _moe(name: str, tokens: int) -> None:
    model = experts.MODELS[name]
    *pair, second = experts.random_experts(name)
    weights, ids = torch.rand(tokens, model.experts, device="cuda").topk(model.top_k)
    nvfp4.moe(gaussian(tokens, model.k), nvfp4.pack(*pair), nvfp4.pack(second), ids.int(), weights)
    torch.cuda.synchronize()


def _quantizers() -> None:
    x = gaussian(quantizer.SIZE, quantizer.SIZE)
    for recipe in quantizer.RECIPES:
        quantizer.ours(x, recipe)
    quantizer.gemlite(x)


def _triton_kernels(shapes: Sequence[tuple[int, int]]) -> None:
    streaming.readers([streaming.random_words(2**20)])
    for (_, n), early in product(shapes, (False, True)):
        peers.then_activation(partial(gaussian, 1, 2 * n), early)
    nvfp4.dequantize(*random_weights(64, 64, 1), "bfloat16")
    torch.cuda.synchronize()


def _other_tasks(options: argparse.Namespace) -> dict[str, Task]:
    tasks: dict[str, Task] = {"Triton": partial(_triton_kernels, list(_fused_cases(options)))}
    if "quantizer" in options.benchmarks:
        tasks["quantizers"] = _quantizers
    for name in options.models if "experts" in options.benchmarks else ():
        tasks |= {f"{name}, {m} tokens": partial(_moe, name, m) for m, _ in experts.CASES[name]}
    return tasks | {f"products {share}": partial(_gemms, options, share) for share in range(_PROCESSES)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--benchmarks", nargs="+", choices=_BENCHMARKS, default=_BENCHMARKS)
    parser.add_argument(
        "--layers", nargs="+", type=sweep.layer_argument, default=list(sweep.SHAPES), help="of the sweep"
    )
    parser.add_argument("--models", nargs="+", choices=experts.MODELS, default=list(experts.MODELS))
    options = parser.parse_args()
    start = time.perf_counter()
    # CUDA does not survive a fork.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        ours = {name: pool.submit(task) for name, task in _other_tasks(options).items()}
        humming = _compile_humming(options)
        print(f"{len(humming)} Humming kernels after {time.perf_counter() - start:.0f} s", flush=True)
    failures = {name: error for name, task in (ours | humming).items() if (error := task.exception())}
    for name, error in failures.items():
        print(f"Failed: {name}: {error!r}")
    print(f"The rest after {time.perf_counter() - start:.0f} s")
    return int(bool(failures))


if __name__ == "__main__":
    raise SystemExit(main())

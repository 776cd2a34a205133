"""Quantize, pack and run SwiGLU layers, and check the results."""

import hashlib
from collections.abc import Iterator

import numpy as np

import nvfp4
from nvfp4._backends import select
from nvfp4.cli.models import Layer, mlp_layers
from nvfp4.cuda_kernels.runtime import toolchain

_N, _K = 1536, 576  # the layer shape of SmolLM2-135M
_ROWS, _COLS = slice(8), slice(512)  # the corner that a fingerprint covers
_EMULATED_TOKENS, _EMULATED_N, _EMULATED_K = 16, 64, 512
_TOLERANCE = 2.0**-8  # the unit roundoff of a bfloat16 result


def _random_layers(count: int) -> Iterator[Layer]:
    for index in range(count):
        weights = np.random.default_rng([1, index]).standard_normal((2, _N, _K)) / _K**0.5
        yield Layer(f"random layer {index}", *weights.astype("bfloat16"))


def _distance(h: np.ndarray, x: np.ndarray, gate: np.ndarray, up: np.ndarray) -> float:
    """Returns the relative L2 distance of `h` from the textbook SwiGLU formula in float64."""
    g, u = (x.astype(np.float64) @ weight.astype(np.float64).T for weight in (gate, up))
    with np.errstate(over="ignore"):  # An infinite exp gives the right limit, which is 0.
        truth = g / (1 + np.exp(-g)) * u
    return float(np.linalg.norm(h.astype(np.float64) - truth) / (np.linalg.norm(truth) or 1))


def _run_layer(layer: Layer, tokens: int, backend: str) -> bool:
    gate, up = nvfp4.quantize(layer.gate), nvfp4.quantize(layer.up)
    w = nvfp4.pack(gate, up, backend=backend)
    x = np.random.default_rng(0).standard_normal((tokens, w.shape[1])).astype("bfloat16")
    h = nvfp4.gate_up_swiglu(x, w, split_k=1)

    report = nvfp4.verify(x, w, result=h, split_k=1)
    quantized = nvfp4.verify(nvfp4.quantize(x), w)
    arithmetic = _distance(h, x, nvfp4.dequantize(gate), nvfp4.dequantize(up))
    if report.plan.summation.adder in ("hopper", "blackwell"):  # Both add 16-bit products alike.
        source, corner = "computed by the GPU", h[_ROWS, _COLS]
    else:
        source = "predicted for Hopper"
        corner = nvfp4.reference.gate_up_swiglu(x, gate, up, summation="hopper", rows=_ROWS, cols=_COLS)
    megabytes = (layer.gate.nbytes + layer.up.nbytes) / 1e6, w.nbytes / 1e6
    print(f"{layer.name}: {tokens} tokens, K={w.shape[1]}, N={w.shape[0]}, backend {w.backend}")
    print("  weights      {:.2f} MB as floats, {:.2f} MB packed".format(*megabytes))
    print(f"  quantization {_distance(h, x, layer.gate, layer.up):.1e} from float64 on the original weights")
    print(f"  arithmetic   {arithmetic:.1e} from float64 on the quantized weights (at most {_TOLERANCE:.1e})")
    print(f"  bits         {report}")
    print(f"  NVFP4 x      {quantized}")
    print(f"  fingerprint  {hashlib.sha256(corner.tobytes()).hexdigest()[:16]}, {source}\n")
    return report.ok and quantized.ok and arithmetic <= _TOLERANCE


def _run_blackwell(layer: Layer) -> bool:
    """Runs a corner of the layer on both emulated Blackwell kernels, and returns whether they are right."""
    if not toolchain.is_installed():
        print(f"The Blackwell kernels are not emulated. To see them, {toolchain.INSTALL_HINT}.\n")
        return True
    gate, up = (nvfp4.quantize(weight[:_EMULATED_N, :_EMULATED_K]) for weight in (layer.gate, layer.up))
    n, k = gate.shape
    x = nvfp4.quantize(np.random.default_rng(0).standard_normal((_EMULATED_TOKENS, k)))
    print(
        f"{layer.name}, a corner: {_EMULATED_TOKENS} NVFP4 tokens, K={k}, N={n}, on emulated Blackwell cards"
    )
    passed = True
    for backend in ("sm100", "sm120"):
        w = nvfp4.pack(gate, up, backend=backend, emulate=True)
        h = nvfp4.gate_up_swiglu(x, w, split_k=1)
        report = nvfp4.verify(x, w, result=h, split_k=1)
        print(f"  {report}; SHA-256 {hashlib.sha256(h.tobytes()).hexdigest()[:16]}", flush=True)
        passed &= report.ok
    print()
    return passed


def _has_gpu() -> bool:
    try:
        return bool(select.gpus())
    except select.NoGPUError:
        return False


def run(model: str | None, layers: int, tokens: int, backend: str) -> int:
    chosen = _random_layers(layers) if model is None else mlp_layers(model, layers)
    passed = []
    for layer in chosen:
        passed.append(_run_layer(layer, tokens, backend))
    if backend == "auto" and not _has_gpu():
        passed.append(_run_blackwell(layer))
    if not all(passed):
        print(f"FAILED: {passed.count(False)} of {len(passed)} layers are wrong.")
        return 1
    print("OK. The fingerprints are the same on a Hopper GPU and on a machine with none.")
    return 0

"""Packs weights in a backend's own layout, and unpacks them."""

from typing import Any

from nvfp4._backends import select
from nvfp4._backends.cpu import HostWeights
from nvfp4._backends.wait import wait_for
from nvfp4._core.interop import origin_of, stream_handle
from nvfp4._core.weights import PackedWeights, check_packed
from nvfp4.reference.operations import check_bias, check_pair
from nvfp4.reference.tensor import QuantizedTensor, check_compute, check_quantized, check_weight_format


def pack(
    weight: QuantizedTensor,
    up: QuantizedTensor | None = None,
    *,
    bias: Any = None,
    compute: str | None = None,
    backend: str = "auto",
    device: Any = None,
    emulate: bool = False,
    stream: Any = None,
) -> PackedWeights:
    """Arranges weights for a backend, once. It waits for the GPU, so the result is ready on every stream.

    Args:
        weight: [N, K], or [E, N, K] for experts; the gate if `up` is given.
        up: a weight of the same shape. The two keep their own global scales.
        bias: [N] or [E, N]; for a pair `(gate_bias, up_bias)`, either of which may be None.
        compute: "fp8" has every call round the weights and x to FP8, for Hopper's faster tensor cores. That
            costs some accuracy, and only "sm90" and "reference" have it. By default the weights stay exact.
        backend: "sm80", "sm90", "sm100", "sm120", "reference", or "auto" for the GPU's own, if any.
        device: a GPU's index, "cuda:0" or "cpu". The default is where the weights are, or else the
            current GPU.
        emulate: whether to run the named backend's own PTX on the CPU, for host arrays. It is slow, and
            needs the `cuda` extra but no GPU.
        stream: the stream that produced GPU weights; their library's current stream by default.
    """
    if up is None:
        check_quantized(weight, "weight")
        parts, biases = [weight], [bias]
    else:
        parts, biases = [weight, up], list(check_pair(weight, up, bias))
    if len(weight.shape) not in (2, 3) or weight.shape[:-2] == (0,):
        raise ValueError(
            f"the weight has shape {weight.shape}, but must be a matrix [N, K] or a stack [E, N, K]"
        )
    check_weight_format(weight)
    check_compute(compute, weight.format)
    if any(part.expert_offsets is not None for part in parts):
        raise ValueError("the weight has expert_offsets, which are for activations; see nvfp4.stack")
    origins, handle = [origin_of(part) for part in parts], stream_handle(stream)
    for origin in origins:
        wait_for(origin, handle, "pack")
    biases = [None if b is None else check_bias(b, weight.shape) for b in biases]
    backend, runner = select.select(backend, device, origins[0].device, emulate, weight.format)
    if not select.BACKENDS[backend].has(compute):
        raise ValueError(
            f"backend {backend!r} has no compute={compute!r}, which needs 'sm90' on a Hopper card, "
            "or 'reference'; leave it out"
        )
    if runner is None:
        return HostWeights(parts, biases, compute)
    from nvfp4._backends.gpu.weights import DeviceWeights

    return DeviceWeights(backend, runner, parts, biases, compute)


def unpack(w: PackedWeights) -> Any:
    """Returns the QuantizedTensor that was packed, or `(gate, up)`, with the same bytes and library."""
    check_packed(w)
    parts = w._unpack(w._origin)
    return tuple(parts) if w.paired else parts[0]

"""`quantize` and `dequantize`, on the CPU or the GPU according to where the data is."""

from typing import Any

from nvfp4 import reference
from nvfp4._backends.run import Job, perform, perform_on
from nvfp4._backends.wait import wait_for
from nvfp4._core.interop import adopt, origin_of, stream_handle, tensor_from_numpy
from nvfp4.reference.arrays import Array, on_device, result_dtype
from nvfp4.reference.quantization import check_request, with_method
from nvfp4.reference.tensor import QuantizedTensor, check_quantized


def check_quantize(
    x: Array,
    *,
    format: str,
    recipe: str | None,
    method: str = "nearest",
    hessian: Any = None,
    amax: Any = None,
    global_scale: Any,
    global_kind: str,
    check_finite: bool | None,
    expert_offsets: Any,
    stream: Any,
) -> Job:
    array, origin = adopt(x, "x")
    request = check_request(array, format, recipe, amax, global_scale, global_kind, expert_offsets)
    request, handle = with_method(request, method, hessian), stream_handle(stream)

    def on_a_gpu(memory: Any) -> list[QuantizedTensor]:
        from nvfp4._backends.gpu import quantize as on_gpu

        return [on_gpu.quantize(memory, array, origin, request, bool(check_finite))]

    def on_the_cpu(memory: Any) -> list[QuantizedTensor]:
        inputs = {"hessian": hessian, "amax": amax, "global_scale": global_scale}
        inputs["expert_offsets"] = expert_offsets
        if memory:
            memory.wait(f"method={method!r}")
        for value in filter(on_device, inputs.values()):
            wait_for(adopt(value, "x")[1], handle, "quantizing on the CPU")
        options: dict[str, Any] = {"recipe": recipe, "method": method, "global_kind": global_kind}
        q = reference.quantize(array, format, check_finite=check_finite, **inputs, **options)
        return [tensor_from_numpy(q, origin)]

    return Job(origin, handle, (), on_the_cpu if origin.device is None or method == "hessian" else on_a_gpu)


def quantize(
    x: Array,
    format: str = "nvfp4",
    *,
    recipe: str | None = None,
    method: str = "nearest",
    hessian: Any = None,
    amax: Any = None,
    global_scale: Any = None,
    global_kind: str = "multiply",
    check_finite: bool | None = None,
    expert_offsets: Any = None,
    stream: Any = None,
) -> QuantizedTensor:
    """Quantizes floats [..., K] in blocks along K. The CPU and the GPU give the same bytes.

    Args:
        x: bfloat16, float16, float32, or float64 (which is rounded to float32).
        format: "nvfp4", "mxfp4", "fp4" (no block scales), "nf4" (for weights) or "fp8" (for activations).
            MXFP4 and NF4 have no global scale.
        recipe: whose bytes to produce. For NVFP4: "modelopt" (the default), "compressed_tensors", "torchao",
            "transformer_engine" or "vllm". For MXFP4: "floor" (the default), "rceil" or "even".
        method: how NVFP4 weights are rounded. "nearest" takes the recipe's scale for each block, and "search"
            the one of nine with the least error. "hessian" keeps the layer's outputs close instead. It is
            computed on the CPU wherever x is, and refuses NaN and Inf.
        hessian: for that method, `X.T @ X` [K, K] of the layer's typical inputs X.
        amax: a calibrated largest |x| to derive the global scale from. Larger values saturate.
        global_scale: the global scale itself, which is stored as given. With neither this nor `amax`,
            the largest |x| is found. Beside a GPU array, either may be a float32 scalar on the GPU.
        global_kind: whether decoding is to "multiply" or "divide" by the given `global_scale`.
            A derived one has its recipe's kind.
        check_finite: whether NaN or Inf raises ValueError. The default is True on the host, and False
            on a GPU, where checking waits for the stream. If False, such a block gets a NaN scale.
            FP8 marks the value itself, and FP4, which has no NaN, gives 0 or saturates.
        expert_offsets: int32 [E], the end row of each expert's group in x [M, K], which the result keeps.
            Each expert then has its own maximum, and `amax` or `global_scale` may be [E]. Later rows
            count as zeros.
        stream: for a GPU array; its library's current stream by default.
    """
    operands = {
        "x": x,
        "hessian": hessian,
        "amax": amax,
        "global_scale": global_scale,
        "expert_offsets": expert_offsets,
    }
    options = {
        "format": format,
        "recipe": recipe,
        "method": method,
        "global_kind": global_kind,
        "check_finite": check_finite,
    }
    return perform(check_quantize, (), operands, options, stream)[0]


def _check_dequantize(q: QuantizedTensor, dtype: Any, stream: Any) -> Job:
    check_quantized(q, "q")
    dtype, origin = result_dtype(dtype, "dtype"), origin_of(q)

    def work(memory: Any) -> list[Array]:
        if memory is None:
            return [origin.from_numpy(reference.dequantize(q, dtype))]
        from nvfp4._backends.gpu import quantize as on_gpu

        return [on_gpu.dequantize(memory, q, origin, dtype)]

    return Job(origin, stream_handle(stream), (), work)


def dequantize(q: QuantizedTensor, dtype: Any = "float32", *, stream: Any = None) -> Array:
    """Returns the values of `q` in its own array library, as "float32", "bfloat16" or "float16"."""
    return perform(_check_dequantize, (), {"q": q}, {"dtype": dtype}, stream)[0]


def _check_expand(w: Any, x: Array, part: int, stream: None) -> Job:
    origin, dtype = adopt(x, "like")[1], result_dtype(x.dtype, "dtype")
    return Job(origin, stream, (w,), lambda memory: w._expand(memory, part, origin, dtype))


def expand(w: Any, part: int, like: Array) -> Array:
    """Returns `dequantize(unpack(w))`, or one of a pair's, in the library and dtype of `like`.

    It takes one launch, and only weights that have `_expands` allow it.
    """
    return perform_on(_check_expand, (w,), like, part=part)[0]

"""The whole feed-forward block, dense and routed, made of the operations."""

from typing import Any, NamedTuple

from nvfp4 import reference
from nvfp4._api.checks import check_call, check_outs, check_split, check_x
from nvfp4._api.quantize import quantize
from nvfp4._backends.cpu import HostWeights
from nvfp4._core.interop import Origin, adopt, deliver, stream_handle
from nvfp4._core.weights import PackedWeights, check_packed
from nvfp4.reference.activation import check_parameters
from nvfp4.reference.arrays import Array, result_dtype
from nvfp4.reference.feed_forward import ActivationFormat, check_activations, check_chain, check_routing
from nvfp4.reference.operations import activated, check_groups, default_out_dtype
from nvfp4.reference.tensor import QuantizedTensor, checked_globals, with_one_global


class _Block(NamedTuple):
    """The checked arguments that `mlp` and `moe` share."""

    w_gate_up: PackedWeights
    w_down: PackedWeights
    activation: dict[str, Any]  # This has its name and SwiGLU's parameters, as options.
    held: ActivationFormat
    out_dtype: str
    split_k: int | None
    stream: int | None

    def run(self, x: Any, offsets: Any, outs: list[Array] | None = None, fills_tail: bool = True) -> Array:
        """Runs both GEMMs. Rows that no expert has are zeroed only if `fills_tail`, or if they are read."""
        held, shared = self.held, {"expert_offsets": offsets, "stream": self.stream}
        if held.format and not isinstance(x, QuantizedTensor):
            x = quantize(x, **held.options(held.x_global_scale), **shared)
        options = self.activation | held.hidden_options(x)
        first = check_call(None, x, self.w_gate_up, split_k=self.split_k, **options, **shared)
        read_whole = first.origin.device is None or first.output.request is not None
        (hidden,) = self.w_gate_up._run(first._replace(fills_tail=read_whole))
        if held.format and not isinstance(hidden, QuantizedTensor):
            hidden = quantize(hidden, **held.options(held.hidden_global_scale), **shared)
        second = check_call(
            "gemm", hidden, self.w_down, out_dtype=self.out_dtype, split_k=self.split_k, **shared
        )
        return self.w_down._run(second._replace(outs=outs, fills_tail=fills_tail))[0]


def _check_activation(
    w_gate_up: PackedWeights, w_down: PackedWeights, activation: str, limit: Any, alpha: Any, beta: Any
) -> dict[str, Any]:
    """Checks that the weights suit the activation, and returns it as options of the first GEMM."""
    if w_down.paired:
        raise ValueError("the block takes pack(gate, up) and then pack(down); check their order")
    activated(activation, weights=2 if w_gate_up.paired else 1)
    check_parameters(activation, limit, alpha, beta)
    return {"activation": activation, "limit": limit, "alpha": alpha, "beta": beta}


def _check_block(
    x: Any, origin: Origin, w_gate_up: Any, w_down: Any, held: ActivationFormat, out: Any, out_dtype: Any
) -> tuple[str, list[Array] | None]:
    """Checks that the weights fit together, and returns the result's dtype and any array for it."""
    check_chain(w_gate_up.shape, w_down.shape)
    if len({(w.backend, w.device, w.emulated) for w in (w_gate_up, w_down)}) > 1:
        raise ValueError(f"{w_gate_up} and {w_down} run in different places; pack both the same way")
    for name in ("x_global_scale", "hidden_global_scale"):
        if getattr(held, name) is not None:
            checked_globals(getattr(held, name), w_gate_up.experts, name)
    dtype = None if out_dtype is None else result_dtype(out_dtype, "out_dtype")
    if out is None:
        return dtype or default_out_dtype(x), None
    outs, dtype = check_outs(out, 1, origin, (*x.shape[:-1], w_down.shape[-2]), dtype)
    return dtype, outs


def mlp(
    x: Any,
    w_gate_up: PackedWeights,
    w_down: PackedWeights,
    *,
    activation: str = "swiglu",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    activation_format: str | None = None,
    x_global_scale: Any = None,
    hidden_global_scale: Any = None,
    global_kind: str = "multiply",
    recipe: str | None = None,
    expert_offsets: Any = None,
    out_dtype: Any = None,
    split_k: int | None = None,
    out: Array = None,
    stream: Any = None,
) -> Array:
    """Runs a whole feed-forward block, by default `gemm(gate_up_swiglu(x, w_gate_up), w_down)`.

    The options that are not listed here are those of `gate_up_swiglu`.

    Args:
        x: [..., K] floats, or a QuantizedTensor.
        w_gate_up: `pack(gate, up)`, or `pack(up)` for an activation with no gate.
        w_down: `pack(down)`, for the same backend and device.
        activation: "swiglu", "geglu", or "relu2", which is `max(y, 0) ** 2` and has no gate.
        activation_format: "nvfp4", "mxfp4", "fp4" or "fp8", to quantize x and the hidden values, as a
            quantized x implies. Otherwise hidden values are float16 for float16 x, and else bfloat16.
        x_global_scale: x's calibrated global scale, or each expert's. The default comes from x's maximum.
        hidden_global_scale: the same for the hidden values, which the first GEMM then quantizes itself.
            Without it, or in another format than NVFP4, they pass through memory in float32.
        global_kind: whether those two are to "multiply" or "divide" by.
        recipe: the recipe of both quantizations. NaN and Inf spoil only their own rows.
        out_dtype: "bfloat16", "float16" or "float32".
    """
    check_packed(w_down, "w_down")
    x, origin = check_x(x, check_packed(w_gate_up, "w_gate_up"))
    held = check_activations(
        x,
        (w_gate_up.format, w_down.format),
        activation_format,
        x_global_scale,
        hidden_global_scale,
        global_kind,
        recipe,
    )
    options = _check_activation(w_gate_up, w_down, activation, limit, alpha, beta)
    dtype, outs = _check_block(x, origin, w_gate_up, w_down, held, out, out_dtype)
    block = _Block(w_gate_up, w_down, options, held, dtype, split_k, stream_handle(stream))
    result = block.run(x, check_groups(x, w_gate_up.shape, expert_offsets), outs)
    return result if out is not None or isinstance(x, QuantizedTensor) else origin.export(result)


def moe(
    x: Any,
    w_gate_up: PackedWeights,
    w_down: PackedWeights,
    topk_ids: Array,
    topk_weights: Array,
    *,
    activation: str = "swiglu",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    activation_format: str | None = None,
    x_global_scale: Any = None,
    hidden_global_scale: Any = None,
    global_kind: str = "multiply",
    recipe: str | None = None,
    out_dtype: Any = None,
    split_k: int | None = None,
    out: Array = None,
    stream: Any = None,
) -> Array:
    """Returns each token's weighted sum of `mlp` over its chosen experts. It has the options of `mlp`.

    Each expert's result is rounded to `out_dtype`. A token's are then weighted and added in float32, in the
    order of `topk_ids`. A maximum that is found is each expert's own, over the tokens sent to it.

    Args:
        x: [..., K] floats, or a QuantizedTensor with one global scale.
        w_gate_up: as for `mlp`, packed from stacks [E, N, K].
        w_down: the packed stack of down projections.
        topk_ids: int32 or int64 [..., top_k]. An id of -1 is skipped, and a repeated one counts each time.
            Any other id outside the experts is an error on the host, and is skipped on a GPU.
        topk_weights: floats of the same shape. They are used as they are, with no normalising.
    """
    check_packed(w_down, "w_down")
    x, origin = check_x(x, check_packed(w_gate_up, "w_gate_up"))
    x = with_one_global(x, "x") if isinstance(x, QuantizedTensor) else x
    ids, weights = adopt(topk_ids, "topk_ids")[0], adopt(topk_weights, "topk_weights")[0]
    check_routing(tuple(x.shape), w_gate_up.shape, ids, weights)
    held = check_activations(
        x,
        (w_gate_up.format, w_down.format),
        activation_format,
        x_global_scale,
        hidden_global_scale,
        global_kind,
        recipe,
    )
    options = _check_activation(w_gate_up, w_down, activation, limit, alpha, beta)
    dtype, outs = _check_block(x, origin, w_gate_up, w_down, held, out, out_dtype)
    block = _Block(w_gate_up, w_down, options, held, dtype, split_k, stream_handle(stream))
    if not isinstance(w_gate_up, HostWeights):
        from nvfp4._backends.gpu.routing import Router

        router = Router(w_gate_up, origin, block.stream, ids)
        return router.combine(block.run(*router.gather(x), fills_tail=router.on_host), weights, outs)

    assert isinstance(w_down, HostWeights)
    w_gate_up.check_stream(origin, block.stream)
    check_split(split_k)
    gate = w_gate_up._parts[0] if w_gate_up.paired else None
    result = reference.moe(
        x,
        gate,
        w_gate_up._parts[-1],
        w_down._parts[0],
        ids,
        weights,
        bias=w_gate_up._biases if w_gate_up.paired else w_gate_up._biases[0],
        down_bias=w_down._biases[0],
        **options,
        activation_format=activation_format,
        x_global_scale=x_global_scale,
        hidden_global_scale=hidden_global_scale,
        global_kind=global_kind,
        recipe=recipe,
        out_dtype=dtype,
    )
    return deliver([result], origin, outs)[0]

"""The whole feed-forward block, dense and routed, made of the operations."""

import math
from functools import partial
from typing import Any, NamedTuple

from nvfp4 import reference
from nvfp4._api.checks import check_call, check_outs, check_split, check_x
from nvfp4._api.quantize import check_quantize
from nvfp4._backends.cpu import HostWeights
from nvfp4._backends.run import Job, perform, perform_on, run
from nvfp4._core.call import Call
from nvfp4._core.interop import Origin, adopt, deliver, stream_handle
from nvfp4._core.weights import PackedWeights, check_packed
from nvfp4.reference.activation import check_parameters
from nvfp4.reference.arrays import Array, result_dtype
from nvfp4.reference.feed_forward import ActivationFormat, check_activations, check_chain, check_routing
from nvfp4.reference.operations import activated, check_groups, default_out_dtype
from nvfp4.reference.tensor import QuantizedTensor, checked_globals, with_one_global


class _Block(NamedTuple):
    """The checked arguments that `mlp` and `moe` share."""

    x: Any
    origin: Origin
    w_gate_up: PackedWeights
    w_down: PackedWeights
    activation: dict[str, Any]  # This has its name and SwiGLU's parameters, as options.
    held: ActivationFormat
    out_dtype: str
    outs: list[Array] | None
    split_k: int | None
    stream: int | None

    def job(self, work: Any) -> Job:
        return Job(self.origin, self.stream, (self.w_gate_up, self.w_down), work)

    def _quantized(self, memory: Any, x: Any, global_scale: Any, offsets: Any) -> Any:
        """Returns x in the block's activation format. Host x is quantized on the host."""
        if not self.held.format or isinstance(x, QuantizedTensor):
            return x
        job = check_quantize(x, **self.held.options(global_scale), expert_offsets=offsets, stream=self.stream)
        return (run(job) if memory is None or job.origin.device is None else job.work(memory))[0]

    def _first_gemm(self, x: Any, offsets: Any, slots: int | None = None) -> Call:
        options = {"expert_offsets": offsets, "split_k": self.split_k, "stream": self.stream, "slots": slots}
        call = check_call(
            None, x, self.w_gate_up, **self.activation, **self.held.hidden_options(x), **options
        )
        read_whole = call.origin.device is None or call.output.request is not None
        return call._replace(origin=call.origin.inner, fills_tail=read_whole)

    def mlp(
        self, memory: Any, offsets: Any, fills_tail: bool = True, first: Call | None = None
    ) -> list[Array]:
        """Runs both GEMMs, with `first` as the first if that is given.

        Rows that no expert has are zeroed only if `fills_tail`, or if they are read.
        """
        held, shared = self.held, {"expert_offsets": offsets, "split_k": self.split_k, "stream": self.stream}
        if first is None:
            first = self._first_gemm(self._quantized(memory, self.x, held.x_global_scale, offsets), offsets)
        (hidden,) = self.w_gate_up._run(memory, first)
        hidden = self._quantized(memory, hidden, held.hidden_global_scale, offsets)
        second = check_call("gemm", hidden, self.w_down, out_dtype=self.out_dtype, **shared)
        second = second._replace(origin=self.origin, outs=self.outs, fills_tail=fills_tail, follows_gemm=True)
        return self.w_down._run(memory, second)

    def moe(self, memory: Any, ids: Array, weights: Array) -> list[Array]:
        if memory is None:
            return deliver([self._moe_by_the_oracle(ids, weights)], self.origin, self.outs)
        from nvfp4._backends.gpu.routing import Router

        router = Router(memory, self.w_gate_up.shape[0], self.origin, ids)
        first = self._gathering_gemm(router)
        rows = None if first else router.gather(self.x)
        experts = self._replace(x=rows, origin=router.rows_origin, outs=None)
        (results,) = experts.mlp(memory, router.offsets, router.on_host, first)
        return [router.combine(results, weights, self.outs)]

    def _gathering_gemm(self, router: Any) -> Call | None:
        """Returns a first GEMM that gathers its own rows, or None if they must be gathered for it."""
        from nvfp4._backends.gpu.prepare_x import MAX_GATHERED_BYTES

        if self.held.format or 2 * math.prod(self.x.shape) > MAX_GATHERED_BYTES:
            return None
        call = self._first_gemm(self.x, router.offsets, router.slots)
        schedule = self.w_gate_up._schedule(call)[0]
        return call._replace(sources=router.sources) if schedule and schedule.gathers else None

    def _moe_by_the_oracle(self, ids: Array, weights: Array) -> Array:
        first, second, held = self.w_gate_up, self.w_down, self.held
        assert isinstance(first, HostWeights) and isinstance(second, HostWeights)
        first.check_stream(self.origin, self.stream)
        return reference.moe(
            self.x,
            first._parts[0] if first.paired else None,
            first._parts[-1],
            second._parts[0],
            ids,
            weights,
            bias=first._biases if first.paired else first._biases[0],
            down_bias=second._biases[0],
            **self.activation,
            activation_format=held.format,
            x_global_scale=held.x_global_scale,
            hidden_global_scale=held.hidden_global_scale,
            global_kind=held.global_kind,
            recipe=held.recipe,
            summation=[reference.Summation(compute=w.compute) for w in (first, second)],
            out_dtype=self.out_dtype,
        )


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
    w_gate_up: PackedWeights,
    w_down: PackedWeights,
    *,
    x: Any,
    activation: str,
    limit: Any,
    alpha: Any,
    beta: Any,
    activation_format: str | None,
    out_dtype: Any,
    split_k: Any,
    stream: Any,
    out: Any = None,
    **quantizing: Any,
) -> _Block:
    check_packed(w_down, "w_down")
    x, origin = check_x(x, check_packed(w_gate_up, "w_gate_up"))
    formats, compute = (w_gate_up.format, w_down.format), w_gate_up.compute or w_down.compute
    held = check_activations(x, formats, activation_format, **quantizing, compute=compute)
    options = _check_activation(w_gate_up, w_down, activation, limit, alpha, beta)
    check_chain(w_gate_up.shape, w_down.shape)
    if len({(w.backend, w.device, w.emulated) for w in (w_gate_up, w_down)}) > 1:
        raise ValueError(f"{w_gate_up} and {w_down} run in different places; pack both the same way")
    for name in ("x_global_scale", "hidden_global_scale"):
        if getattr(held, name) is not None:
            checked_globals(getattr(held, name), w_gate_up.experts, name)
    dtype, outs = None if out_dtype is None else result_dtype(out_dtype, "out_dtype"), None
    if out is not None:
        outs, dtype = check_outs(out, 1, origin, (*x.shape[:-1], w_down.shape[-2]), dtype)
    dtype, split_k = dtype or default_out_dtype(x), check_split(split_k)
    return _Block(x, origin, w_gate_up, w_down, options, held, dtype, outs, split_k, stream_handle(stream))


def _check_mlp(*weights: PackedWeights, expert_offsets: Any, **options: Any) -> Job:
    block = _check_block(*weights, **options)
    return block.job(partial(block.mlp, offsets=check_groups(block.x, weights[0].shape, expert_offsets)))


def _check_moe(*weights: PackedWeights, x: Any, topk_ids: Any, topk_weights: Any, **options: Any) -> Job:
    x = with_one_global(x, "x") if isinstance(x, QuantizedTensor) else x
    block = _check_block(*weights, x=x, **options)
    (ids, ids_origin), (factors, factors_origin) = (
        adopt(topk_ids, "topk_ids"),
        adopt(topk_weights, "topk_weights"),
    )
    check_routing(tuple(block.x.shape), weights[0].shape, ids, factors)
    borrows = block.origin.borrowed or ids_origin.borrowed or factors_origin.borrowed
    block = block._replace(origin=block.origin._replace(borrowed=borrows))
    return block.job(partial(block.moe, ids=ids, weights=factors))


_PLAIN = dict.fromkeys(
    ["activation_format", "x_global_scale", "hidden_global_scale", "recipe", "out_dtype", "expert_offsets"]
)
_check_plain_mlp = partial(_check_mlp, **_PLAIN, global_kind="multiply")


def plain_mlp(x: Any, w_gate_up: PackedWeights, w_down: PackedWeights, options: dict[str, Any]) -> Array:
    """Runs `mlp` in less host time, for a module. `options` has the activation's four, and `split_k`."""
    return perform_on(_check_plain_mlp, (w_gate_up, w_down), x, **options)[0]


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
    operands = {
        "x": x,
        "x_global_scale": x_global_scale,
        "hidden_global_scale": hidden_global_scale,
        "expert_offsets": expert_offsets,
    }
    options = {
        "activation": activation,
        "limit": limit,
        "alpha": alpha,
        "beta": beta,
        "activation_format": activation_format,
        "global_kind": global_kind,
        "recipe": recipe,
        "out_dtype": out_dtype,
        "split_k": split_k,
    }
    return perform(_check_mlp, (w_gate_up, w_down), operands, options, stream, out)[0]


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
    operands = {
        "x": x,
        "x_global_scale": x_global_scale,
        "hidden_global_scale": hidden_global_scale,
        "topk_ids": topk_ids,
        "topk_weights": topk_weights,
    }
    options = {
        "activation": activation,
        "limit": limit,
        "alpha": alpha,
        "beta": beta,
        "activation_format": activation_format,
        "global_kind": global_kind,
        "recipe": recipe,
        "out_dtype": out_dtype,
        "split_k": split_k,
    }
    return perform(_check_moe, (w_gate_up, w_down), operands, options, stream, out)[0]

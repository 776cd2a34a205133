"""`warm_up`, which compiles ahead of time by rehearsing calls at every size that has a plan of its own."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

from nvfp4._api.checks import check_call
from nvfp4._api.feed_forward import mlp, moe
from nvfp4._api.quantize import quantize
from nvfp4._backends.run import job_of, run
from nvfp4._core.weights import PackedWeights, check_packed
from nvfp4.cuda_kernels.host.planner.schedule import planned_sizes
from nvfp4.cuda_kernels.runtime.signature import KernelSpec
from nvfp4.reference.activation import ACTIVATIONS
from nvfp4.reference.arrays import FLOAT_DTYPES, RESULT_DTYPES, dtype_name
from nvfp4.reference.feed_forward import ActivationFormat
from nvfp4.reference.formats import FORMATS
from nvfp4.reference.tensor import check_choice

_X_TYPES = (*FLOAT_DTYPES, *(name for name, form in FORMATS.items() if form.for_x))


class Scene(NamedTuple):
    """One kind of call.

    Attributes:
        call: takes x, and then what `takes` names: "routing" for `moe`'s two arrays, or "offsets".
        dtype: x's dtype or format.
        rows: the most rows that its GEMMs get.
        activation_format: what the call quantizes float x to, if anything.
        split_k: the call's own. Nothing else can tell two scenes apart that begin with the same kernels.
    """

    weights: tuple[Any, ...]
    call: Callable[..., object]
    dtype: str
    rows: int
    takes: str | None = None
    activation_format: str | None = None
    split_k: int | None = None

    def rehearse(self, rehearsal: Any, m: int, ids: str = "int32", factors: str = "float32") -> None:
        """Makes the call on m rows. No kernel depends on top_k, so each token chooses one expert."""
        first = self.weights[0]
        x = rehearsal.empty((m, first.shape[-1]), self.dtype if self.dtype in FLOAT_DTYPES else "bfloat16")
        others: dict[str | None, list[Any]] = {
            None: [],
            "offsets": [((first.experts,), "int32")],
            "routing": [((m, 1), ids), ((m, 1), factors)],
        }
        x = x if self.dtype in FLOAT_DTYPES else quantize(x, self.dtype)
        self.call(x, *(rehearsal.empty(*form) for form in others[self.takes]))


def positive(value: Any, argument: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument}={value!r} is not an integer; pass one")
    if value < 1:
        raise ValueError(f"{argument}={value} must be at least 1")
    return operator.index(value)


def x_types(dtype: Any) -> list[str]:
    names = [dtype_name(each) for each in (dtype if isinstance(dtype, tuple | list) else [dtype])]
    for name in names:
        check_choice("dtype", name, _X_TYPES)
    return names


def _distinct(scenes: list[Scene], rehearsal: Any) -> list[Scene]:
    """Leaves out the scenes that are another's but for the values of their weights, as most layers are."""
    distinct = {}
    for scene in scenes:
        rehearsal.kernels.clear()
        scene.rehearse(rehearsal, 1)
        shapes = [(w.backend, w.shape) for w in scene.weights]
        distinct[(*rehearsal.kernels, *shapes, scene.rows, scene.split_k)] = scene
    return list(distinct.values())


def _kernels(scenes: list[Scene], rehearsal: Any) -> Iterator[KernelSpec]:
    """Yields kernels as they are found. Large tiles compile slowest, so the largest sizes come first."""
    calls: list[Any] = [(m, scene, ()) for scene in scenes for m in planned_sizes(scene.rows)]
    routed = [scene for scene in scenes if scene.takes == "routing"]
    calls += product([1], routed, product(("int32", "int64"), RESULT_DTYPES))
    for m, scene, dtypes in sorted(calls, key=lambda call: -call[0]):
        rehearsal.kernels.clear()
        scene.rehearse(rehearsal, m, *dtypes)
        yield from rehearsal.kernels


def prepare(scenes: Iterable[Scene], tune: bool) -> None:
    """Compiles and loads the scenes' kernels, after tuning if asked. The reference backend has none."""
    by_device = defaultdict(list)
    for scene in scenes:
        first = scene.weights[0]
        if tune and first.emulated:
            raise ValueError("tune=True times a real GPU, and these weights are emulated; leave it out")
        if first.backend != "reference":
            by_device[first.device, first._device.target].append(scene)
    for own in by_device.values():
        from nvfp4._api import tune as tuning
        from nvfp4._backends.gpu.rehearsal import Rehearsal, build

        device = own[0].weights[0]._device
        rehearsal = Rehearsal(device)
        own = _distinct(own, rehearsal)
        if tune:
            formats = [s.activation_format if s.dtype in FLOAT_DTYPES else s.dtype for s in own]
            gemms = [(w, x, s.rows) for s, x in zip(own, formats, strict=True) for w in s.weights]
            tuning.tune(Rehearsal(device), gemms)
        build(device, _kernels(own, rehearsal))


def _operation(
    w: PackedWeights, op: str | None, options: dict[str, Any], x: Any, offsets: Any = None
) -> None:
    run(job_of(check_call(op, x, w, expert_offsets=offsets, **options), w))


def _part_of_a_block(
    w: PackedWeights, activates: bool, options: dict[str, Any], x: Any, *offsets: Any
) -> None:
    """Runs one GEMM by itself, with those of `mlp`'s options that concern it."""
    own = dict(options)
    held = ActivationFormat(*(own.pop(name, default) for name, default in _QUANTIZING.items()))
    if held.format:
        own.setdefault("out_dtype", x.dtype)
        x = quantize(x, **held.options(held.x_global_scale), expert_offsets=offsets[0] if offsets else None)
    if not activates:
        own = {name: value for name, value in own.items() if name not in _GATING}
    _operation(w, None, own, x, *offsets)


_GATING = ("activation", "limit", "alpha", "beta")
_QUANTIZING = {
    "activation_format": None,
    "x_global_scale": None,
    "hidden_global_scale": None,
    "global_kind": "multiply",
    "recipe": None,
}


def _calls(
    weights: tuple[PackedWeights, ...], op: str | None, options: dict[str, Any]
) -> Iterator[tuple[tuple[PackedWeights, ...], Callable[..., object], str | None]]:
    """Yields the weights of each call, the call, and what it takes beside x."""
    takes = {w: "offsets" if w.experts else None for w in weights}
    if op is not None:
        yield from (((w,), partial(_operation, w, op, options), takes[w]) for w in weights)
        return
    check_choice("activation", activation := options.get("activation", "swiglu"), ACTIVATIONS)
    gated, downs = ACTIVATIONS[activation].inputs == 2, set()
    for first, down in pairwise(weights):
        chained = (first.shape[:-1], first.device) == ((*down.shape[:-2], down.shape[-1]), down.device)
        if chained and first.paired == gated and not down.paired and first not in downs:
            downs.add(down)
            yield (first, down), partial(_mlp, first, down, options), takes[first]
            if first.experts:
                yield (first, down), partial(_moe, first, down, options), "routing"
    for w in weights:
        activates = w.paired or not (gated or w in downs)
        yield (w,), partial(_part_of_a_block, w, activates, options), takes[w]


def _mlp(first: Any, down: Any, options: dict[str, Any], x: Any, offsets: Any = None) -> None:
    mlp(x, first, down, expert_offsets=offsets, **options)


def _moe(first: Any, down: Any, options: dict[str, Any], x: Any, ids: Any, factors: Any) -> None:
    moe(x, first, down, ids, factors, **options)


def _usual_types(weights: tuple[PackedWeights, ...], options: dict[str, Any]) -> list[str]:
    floats = [
        name for name in RESULT_DTYPES if name != "float16" or not any(w._float16_misfit for w in weights)
    ]
    first = weights[0].format
    own = first in FORMATS[first].x_formats and all(w.format == first and not w.compute for w in weights)
    return floats + [weights[0].format] * (own and not options.keys() & _QUANTIZING.keys())


def warm_up(
    *weights: PackedWeights,
    max_tokens: int = 8192,
    tune: bool = False,
    dtype: Any = None,
    top_k: int = 8,
    op: str | None = None,
    **options: Any,
) -> None:
    """Compiles, on every core, the kernels that calls on these weights need, so that no later call stalls.

    It covers each weight's own operation. Where `pack(down)` follows the first weights of its block, it
    covers `mlp` and `moe` too. Weights of the reference backend need nothing.

    Args:
        weights: results of `pack`. One layer stands for all others of its shape.
        max_tokens: the most tokens that a call will have.
        tune: whether to time the likely tiles and splits on this card as well. The cache keeps the times, and
            every later call of that shape follows them, in any process. `plan` says what they chose.
        dtype: the type of x, or a list of them: a float dtype or a format. The default is bfloat16, float16,
            float32 and the weights' own format.
        top_k: the most experts that a token will choose.
        op: the name of one operation to cover instead, such as "gate_up".
        **options: the options that the calls will have, which are those of `mlp`, or of `op` if it is given.
            The values of scales and of SwiGLU's parameters do not matter, only whether there are any.
    """
    if not weights:
        raise TypeError("warm_up needs weights; pass the results of nvfp4.pack")
    for index, w in enumerate(weights):
        check_packed(w, f"weights[{index}]")
    max_tokens, top_k = positive(max_tokens, "max_tokens"), positive(top_k, "top_k")
    given = None if dtype is None else x_types(dtype)
    planning = options.get("activation_format"), options.get("split_k")
    scenes = [
        Scene(own, call, x_type, max_tokens * (top_k if takes else 1), takes, *planning)
        for own, call, takes in _calls(weights, op, options)
        for x_type in given or _usual_types(own, options)
    ]
    prepare(scenes, tune)

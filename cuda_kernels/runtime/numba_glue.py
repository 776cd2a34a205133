"""Holds all that is specific to Numba: inline PTX, static loops, and compiling to PTX with no GPU."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import dispatcher, types
from numba.cuda.extending import core_models, intrinsic, register_model

from nvfp4.cuda_kernels.runtime.signature import TENSOR_MAP_CODE, KernelSpec, field_codes, field_types

DeviceFunction = Callable[..., Any]
_Function = TypeVar("_Function", bound=DeviceFunction)

# Numba widens integer arithmetic to 64 bits and float literals to float64; these narrow them again.
u32: Any = types.uint32
i32: Any = types.int32
u64: Any = types.uint64
f32: Any = types.float32

SHARED_SYMBOL = "shared_memory"

_CONSTRAINT_TYPES = {"r": u32, "l": u64, "f": f32}
_ARGUMENT_TYPES = {"I": u32, "Q": u64, "f": f32, TENSOR_MAP_CODE: u64}

_device_functions: dict[tuple[Any, ...], Any] = {}


def device(function: _Function) -> _Function:
    """Marks a function that runs on the GPU and is inlined. mypy still checks calls against its signature.

    Most of a build is Numba typing functions, so closures of the same code and values become one function,
    which kernels share. `asm` and the static loops are cached for the same reason.
    """
    values = function.__defaults__, *(cell.cell_contents for cell in function.__closure__ or ())
    # The text tells apart values that are equal but compile differently, such as 1 and True, or 0.0 and -0.0.
    key = id(function.__code__), values, repr(values)
    if key not in _device_functions:
        _device_functions[key] = cuda.jit(device=True, forceinline=True)(function)
    return _device_functions[key]


def _unpack(builder: Any, aggregate: Any, count: int) -> list[Any]:
    return [builder.extract_value(aggregate, i) for i in range(count)]


def _scalars(builder: Any, value: Any, kind: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the leaves of nested tuples, with their types."""
    if isinstance(kind, types.BaseTuple):
        for item, item_kind in zip(_unpack(builder, value, len(kind)), kind, strict=True):
            yield from _scalars(builder, item, item_kind)
    else:
        yield value, kind


def _assemble(context: Any, builder: Any, kind: Any, leaves: Iterator[Any]) -> Any:
    """Builds nested tuples from their leaves, which undoes `_scalars`."""
    if not isinstance(kind, types.BaseTuple):
        return next(leaves)
    return context.make_tuple(builder, kind, [_assemble(context, builder, item, leaves) for item in kind])


@cache
def asm(
    text: str, outs: str = "", ins: str = "", *, pure: bool = False, tied: bool = False, nest: int = 1
) -> DeviceFunction:
    """Makes a device function of a PTX snippet.

    `outs` and `ins` have a letter for each operand: r (32 bits), l (64 bits) or f (float32). Tuple
    arguments are flattened, and several outputs form a tuple, of tuples of `nest` if that is given.
    A `pure` snippet may be moved or dropped. With `tied`, the first arguments are the outputs' old values,
    updated in the same registers.
    """
    letters = outs + ins if tied else ins
    constraints = ["=" + letter for letter in outs] + [str(i) for i in range(len(outs)) if tied] + list(ins)
    if not pure:
        constraints.append("~{memory}")
    result = _CONSTRAINT_TYPES[outs[0]] if outs else types.void
    if len(outs) > 1:
        result = types.UniTuple(types.UniTuple(result, nest) if nest > 1 else result, len(outs) // nest)

    def lower(context: Any, builder: Any, signature: Any, packed: Sequence[Any]) -> Any:
        operands = [
            context.cast(builder, value, kind, _CONSTRAINT_TYPES[letter])
            for (value, kind), letter in zip(
                _scalars(builder, packed[0], signature.args[0]), letters, strict=True
            )
        ]
        fields = [context.get_value_type(_CONSTRAINT_TYPES[letter]) for letter in outs]
        returned = ir.LiteralStructType(fields) if len(outs) > 1 else fields[0] if outs else ir.VoidType()
        prototype = ir.FunctionType(returned, [operand.type for operand in operands])
        value = builder.asm(prototype, text, ",".join(constraints), operands, not pure)
        if len(outs) > 1:
            return _assemble(context, builder, result, iter(_unpack(builder, value, len(outs))))
        return value if outs else context.get_dummy_value()

    @intrinsic
    def snippet(typing: Any, *args: Any) -> Any:
        return result(types.StarArgTuple.from_types(args)), lower

    return snippet


@cache
def scalar_or_pair(scalar: DeviceFunction, pair: DeviceFunction) -> DeviceFunction:
    """Joins two `asm` snippets on float32. `pair` runs if any argument is a pair, with the others doubled."""

    @intrinsic
    def either(typing: Any, *args: Any) -> Any:
        paired = any(isinstance(kind, types.BaseTuple) for kind in args)
        function = typing.resolve_value_type(pair if paired else scalar)
        inner = typing.resolve_function_type(function, (f32,) * (1 + paired) * len(args), {})

        def lower(context: Any, builder: Any, signature: Any, packed: Sequence[Any]) -> Any:
            floats = []
            for value, kind in zip(_unpack(builder, packed[0], len(args)), args, strict=True):
                leaves = [context.cast(builder, *leaf, f32) for leaf in _scalars(builder, value, kind)]
                floats += leaves * ((1 + paired) // len(leaves))
            given = context.make_tuple(builder, inner.args[0], floats)
            return context.get_function(function, inner)(builder, [given])

        return inner.return_type(types.StarArgTuple.from_types(args)), lower

    return either


@cache
def _repeat(count: int, body: DeviceFunction, carries_state: bool) -> DeviceFunction:
    @intrinsic
    def repeated(typing: Any, *args: Any) -> Any:
        function = typing.resolve_value_type(body)
        inner = typing.resolve_function_type(function, (types.int64, *map(types.unliteral, args)), {})
        kind = inner.return_type
        if not carries_state and kind != types.void:
            kind = types.UniTuple(kind, count)

        def lower(context: Any, builder: Any, signature: Any, packed: Sequence[Any]) -> Any:
            call, values = context.get_function(function, inner), _unpack(builder, packed[0], len(args))
            results = []
            for i in range(count):
                given = [context.get_constant(types.int64, i), *values]
                if isinstance(inner.args[0], types.BaseTuple):  # A nested loop takes one tuple.
                    given = [context.make_tuple(builder, inner.args[0], given)]
                results.append(call(builder, given))
                if carries_state:
                    values[0] = results[-1]
            if kind == types.void:
                return context.get_dummy_value()
            return results[-1] if kind == inner.return_type else context.make_tuple(builder, kind, results)

        return kind(types.StarArgTuple.from_types(args)), lower

    return repeated


def static_map(count: int, body: DeviceFunction) -> DeviceFunction:
    """Builds `f(*args)`, the tuple of `body(i, *args)`. It is unrolled, so `i` may index registers."""
    return _repeat(count, body, carries_state=False)


def static_fold(count: int, body: DeviceFunction) -> DeviceFunction:
    """Builds `f(state, *args)`, which runs `state = body(i, state, *args)` for each i, unrolled."""
    return _repeat(count, body, carries_state=True)


@contextmanager
def without_gpu(capability: tuple[Any, ...]) -> Iterator[None]:
    # numba-cuda registers an overload of np.row_stack, which NumPy 2.5 removed. And typing a device
    # function asks the driver for the current GPU, even when the target is given.
    lend_row_stack = "row_stack" not in vars(np)
    ask_driver = dispatcher.get_current_device
    if lend_row_stack:
        vars(np)["row_stack"] = np.vstack
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    try:
        yield
    finally:
        dispatcher.get_current_device = ask_driver
        if lend_row_stack:
            del vars(np)["row_stack"]


def _pass_by_value(ptx: str, parameter: str) -> str:
    """Turns a 64-bit parameter into a 128-byte one, and each read of it into its address.

    This is `__grid_constant__`, which Numba lacks. A captured graph then holds its own tensor maps.
    """
    ptx, declared = re.subn(rf"\.param \.[ub]64 {parameter}\b", f".param .align 64 .b8 {parameter}[128]", ptx)
    ptx, read = re.subn(
        rf"ld\.param\.[ub]64\s+(%\w+), \[{parameter}\];",
        rf"mov.b64 \1, {parameter};\n\tcvta.param.u64 \1, \1;",
        ptx,
    )
    if declared != 1 or len(re.findall(rf"{parameter}\b", ptx)) != declared + read:
        raise RuntimeError(f"this libNVVM spells {parameter} in a way that nvfp4 does not know")
    return ptx


def _record_type(arguments: type) -> Any:
    fields = [_ARGUMENT_TYPES.get(field) or _record_type(field) for field in field_types(arguments)]
    return types.BaseTuple.from_types(fields, arguments)


class _WholeTuple(core_models.UniTupleModel):
    """Passes a tuple as one argument. Taking the accumulators apart at each call would slow the build."""

    def get_argument_type(self) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    from_argument = as_argument


def compile_ptx(kernel: DeviceFunction, spec: KernelSpec, capability: tuple[Any, ...]) -> str:
    # Registering at import would change the parameters of a user's own kernels. Only our child gets here.
    register_model(types.UniTuple)(_WholeTuple)
    with without_gpu(capability):
        ptx, _ = cuda.compile(
            kernel,
            (_record_type(spec.arguments),),
            device=False,
            cc=capability,
            abi="numba",
            output="ptx",
            launch_bounds=(spec.threads, spec.ctas_per_sm),
        )
    ptx = ptx.replace(re.findall(r"\.entry (\w+)", ptx)[0], spec.name)
    ptx = re.sub(
        r"^.*NumbaEnv.*\n", "", ptx, flags=re.MULTILINE
    )  # Numba leaves an unused global for each function.
    if capability[0] >= 10:  # Knowing the CTA's exact shape, ptxas keeps a warp's index out of its registers.
        ptx = ptx.replace(".maxntid", ".reqntid")
    for index, code in enumerate(field_codes(spec.arguments)):
        if code == TENSOR_MAP_CODE:
            ptx = _pass_by_value(ptx, f"{spec.name}_param_{index}")
    if spec.shared_bytes:  # The 128-byte swizzle repeats every 1024 bytes.
        declaration = f".extern .shared .align 1024 .b8 {SHARED_SYMBOL}[];"
        ptx = ptx.replace(".address_size 64", f".address_size 64\n{declaration}")
    return ptx

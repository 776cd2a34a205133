"""The activations of `reference.activation`, operation for operation. An input may be a float or a pair."""

from typing import NamedTuple

from nvfp4.cuda_kernels.host.specs import GemmArguments
from nvfp4.cuda_kernels.ptx.pairs import (
    add,
    fma,
    if_negative,
    magnitude,
    maximum,
    minimum,
    multiply,
    negate,
    shift_to_exponent,
    subtract,
)
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, f32
from nvfp4.reference.activation import (
    EXP_FLOOR,
    EXP_POLYNOMIAL,
    GELU_CUBIC,
    GELU_LINEAR,
    LN2_HIGH,
    LN2_LOW,
    LOG2_E,
    ONE,
    RECIPROCAL_POLYNOMIAL,
    ROUNDER,
)


@device
def sigmoid(z: float) -> float:
    t = maximum(negate(magnitude(z)), EXP_FLOOR)
    rounded = fma(t, LOG2_E, ROUNDER)
    n = subtract(rounded, ROUNDER)
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, t))
    c5, c4, c3, c2, c1, c0 = EXP_POLYNOMIAL
    series = fma(fma(fma(fma(fma(c5, r, c4), r, c3), r, c2), r, c1), r, c0)
    e = multiply(series, shift_to_exponent(rounded))
    d3, d2, d1, d0 = RECIPROCAL_POLYNOMIAL
    guess = fma(fma(fma(d3, e, d2), e, d1), e, d0)
    residual = fma(negate(e), guess, subtract(ONE, guess))
    q = fma(guess, fma(residual, residual, residual), guess)
    return if_negative(z, multiply(q, e), q)


@device
def plain_swiglu(gate: float, up: float) -> float:
    return multiply(multiply(gate, sigmoid(gate)), up)


@device
def swiglu(gate: float, up: float, limit: float, alpha: float, beta: float) -> float:
    a = minimum(gate, limit)
    u = add(maximum(minimum(up, limit), negate(limit)), beta)
    return multiply(multiply(a, sigmoid(multiply(alpha, a))), u)


@device
def geglu(gate: float, up: float) -> float:
    z = multiply(gate, fma(multiply(gate, gate), GELU_CUBIC, GELU_LINEAR))
    return multiply(multiply(gate, sigmoid(z)), up)


@device
def relu2(y: float) -> float:
    positive = maximum(y, f32(0))
    return multiply(positive, positive)


@device
def _identity(y: float) -> float:
    return y


class DeviceActivation(NamedTuple):
    """An activation's device functions, which take its one or two inputs."""

    plain: DeviceFunction  # It has the default parameters built in.
    with_parameters: DeviceFunction | None = None  # It also takes the kernel's three parameters.


DEVICE_ACTIVATIONS = {
    None: DeviceActivation(_identity),
    "swiglu": DeviceActivation(plain_swiglu, swiglu),
    "geglu": DeviceActivation(geglu),
    "relu2": DeviceActivation(relu2),
}


def make_activate(name: str | None, plain: bool) -> DeviceFunction:
    """Builds `f(args, inputs)`, which applies the activation of this name, or none."""
    with_defaults, with_parameters = DEVICE_ACTIVATIONS[name]

    @device
    def activate_plain(args: GemmArguments, inputs: tuple[float, ...]) -> float:
        return with_defaults(*inputs)

    if plain or with_parameters is None:
        return activate_plain

    @device
    def activate(args: GemmArguments, inputs: tuple[float, ...]) -> float:
        return with_parameters(*inputs, args.parameter0, args.parameter1, args.parameter2)

    return activate

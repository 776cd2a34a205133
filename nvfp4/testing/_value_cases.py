"""Defines the cases about what the codes, the scales and the options mean."""

from dataclasses import replace
from typing import Any

import numpy as np

from nvfp4.reference.formats import E2M1_VALUES, E8M0_ONE, FORMATS, encode_e2m1, encode_e4m3, pack_nibbles
from nvfp4.reference.tensor import QuantizedTensor
from nvfp4.testing._rules import Rules
from nvfp4.testing._trial import WITH_GLOBALS, Trial, quantized

RULES = Rules()


def _spelled(
    format: str, shape: tuple[int, int], codes: Any, scales: Any, global_: float = 1
) -> QuantizedTensor:
    """Builds a tensor from E2M1 values and the bytes of block scales, both of which broadcast to `shape`."""
    packed = pack_nibbles(encode_e2m1(np.broadcast_to(codes, shape)))
    scales = np.broadcast_to(scales, FORMATS[format].shapes(shape)[1]).astype(np.uint8, order="C")
    return QuantizedTensor(packed, scales, global_, format=format)


@RULES.add()
def ordinary_values(t: Trial) -> None:
    """Random values, in whole tiles, under one global scale. Mend this case first."""
    t.run(*t.inputs(16, 128, 256))


@RULES.add(when=lambda d: d.format in WITH_GLOBALS and d.paired)
def separate_globals(t: Trial) -> None:
    """Gate and up each have a global scale of their own."""
    for sizes in ((1, 3), (2, 0.7)):
        t.run(*t.inputs(4, 32, 64, sizes))


@RULES.add(when=lambda d: d.format == "nvfp4")
def global_not_folded(t: Trial) -> None:
    """A global scale cannot go into the block scales: 1.125 * 0.75 is not an E4M3 number."""
    m, n, k = t.declared.fit(4, 16, 64)
    gate, up = (_spelled("nvfp4", (n, k), 1, encode_e4m3(s), g) for s, g in ((1.0, 1), (1.125, 0.75)))
    t.run(t.x(np.eye(m, k)), t.both(gate, up))


@RULES.add("global_kind", when=lambda d: d.format in WITH_GLOBALS)
def dividing_global(t: Trial) -> None:
    """A global scale whose global_kind is "divide" divides the sum."""

    def dividing(q: QuantizedTensor) -> QuantizedTensor:
        return replace(q, global_scale=1 / q.global_scale, global_kind="divide")

    x, weights = t.inputs(4, 32, 64)
    t.run(dividing(x) if t.declared.quantized else x, list(map(dividing, weights)))


@RULES.add(when=lambda d: d.x_type in WITH_GLOBALS)
def x_global(t: Trial) -> None:
    """The global scale of x counts, and it changes from call to call while the weights stay."""
    x, weights = t.inputs(4, 32, 64)
    call = t.bind(weights)
    for factor in (1, 0.3):
        scaled = replace(x, global_scale=x.global_scale * factor)
        t.judge(call(t.library.move(scaled)), scaled, weights)


@RULES.add()
def nibble_order(t: Trial) -> None:
    """Each token picks out one value of K, so the result shows which nibble that was read from."""
    m, n, k = t.declared.fit(32, 16, 64)
    t.run(t.x(np.eye(m, k)), t.both(t.weight(n, k, 8), t.weight(n, k, 8)))


@RULES.add(when=lambda d: d.format in ("nvfp4", "mxfp4"))
def every_code_and_scale(t: Trial) -> None:
    """Each code under each scale is decoded exactly. Shortcuts tend to flush the subnormal scales."""
    format = t.declared.format
    m, n, k = t.declared.fit(16, 127, 32)
    one, scales = (0x38, np.arange(127)) if format == "nvfp4" else (E8M0_ONE, np.arange(115, 140))
    codes = E2M1_VALUES[(np.arange(k) + np.arange(n)[:, None]) % 16]
    table, ones = _spelled(format, (n, k), codes, np.resize(scales, (n, 1))), _spelled(format, (n, k), 1, one)
    for first in range(0, 16, m):
        x = t.x(np.eye(m, k, first))
        t.run(x, t.both(ones, table))
        if t.declared.paired:
            t.run(x, [table, ones])


@RULES.add(when=lambda d: d.format != "fp4")
def scales_advance(t: Trial) -> None:
    """Every block has its own scale, over enough of K for a pipeline to wrap around."""
    t.run(*t.inputs(4, 32, 2304))


@RULES.add(when=lambda d: d.format == "nvfp4")
def large_sums(t: Trial) -> None:
    """A sum may be far beyond float16 until the global scale brings it back."""
    m, n, k = t.declared.fit(2, 16, 128)
    weight = _spelled("nvfp4", (n, k), 6, encode_e4m3(448.0), 1 / (2688 * k))
    t.run(t.x(np.ones((m, k))), t.both(weight, weight))


@RULES.add(when=lambda d: not d.quantized)
def float_x_is_not_quantized(t: Trial) -> None:
    """Float x keeps its 16 bits: 1.25 beside a 6 does not become the 4-bit 1."""
    m, n, k = t.declared.fit(2, 16, 64)
    second = quantized(np.eye(1, k, 1).repeat(n, 0), t.declared.format, 1)
    t.run(t.x(np.resize([6, 1.25], (m, k))), t.both(second, second))


@RULES.add(when=lambda d: d.paired)
def extreme_gates(t: Trial) -> None:
    """Gates in the hundreds, of either sign, overflow exp but not the activation."""
    t.run(*t.inputs(4, 32, 64, (100, 100)))


@RULES.add("bias")
def bias(t: Trial) -> None:
    """Each column's bias is added once, after the global scale and before any activation."""
    x, weights = t.inputs(5, 144, 1024)
    t.run(x, weights, t.bias(weights))


@RULES.add("limit", when=lambda d: d.paired)
def clamp(t: Trial) -> None:
    """Gate is clamped from above and up on both sides, after the global scale and before the sigmoid."""
    t.run(*t.inputs(8, 32, 64, (3, 3)), limit=2.0)
    t.run(*t.inputs(8, 32, 64, (10, 10)), limit=7.0)


@RULES.add("alpha", when=lambda d: d.paired)
def alpha(t: Trial) -> None:
    """alpha scales the sigmoid's argument, and nothing else."""
    t.run(*t.inputs(4, 32, 64), alpha=1.702)


@RULES.add("beta", when=lambda d: d.paired)
def beta(t: Trial) -> None:
    """beta is added to up."""
    t.run(*t.inputs(4, 32, 64), beta=1.0)


@RULES.add("bias", "limit", "alpha", "beta", when=lambda d: d.paired)
def order_of_options(t: Trial) -> None:
    """In gpt-oss's activation the bias comes before the clamp, and alpha and beta after it."""
    x, weights = t.inputs(8, 32, 64, (7, 7))
    t.run(x, weights, t.bias(weights), limit=7.0, alpha=1.702, beta=1.0)

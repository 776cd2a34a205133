"""Chooses the cases that apply to what a kernel declares."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from nvfp4.reference.arrays import RESULT_DTYPES, dtype_name
from nvfp4.reference.encoders import recipe_name
from nvfp4.reference.formats import BLOCK, FORMATS, WEIGHT_FORMATS
from nvfp4.reference.tensor import check_choice
from nvfp4.testing import _gpu_cases, _quantizer_cases, _shape_cases, _value_cases
from nvfp4.testing._arrays import GPU_LIBRARIES, LIBRARIES
from nvfp4.testing._rules import Rule
from nvfp4.testing._trial import Declaration, NonconformanceError, Trial

_KERNEL_RULES = [*_value_cases.RULES, *_shape_cases.RULES, *_gpu_cases.RULES]


def _features(rules: Iterable[Rule]) -> list[str]:
    return list(dict.fromkeys(need for rule in rules for need in rule.needs))


class Case:
    """One seeded conformance test, made by `kernel_cases` or `quantizer_cases`.

    `str(case)` makes its pytest id.

    Attributes:
        name: the case's name, such as "k_tail". It is the same for each type of x.
    """

    def __init__(self, rule: Rule, declared: Declaration) -> None:
        self.name = rule.body.__name__
        self._rule = rule
        self._declared = declared

    def __repr__(self) -> str:
        return f"{self.name}-{self._declared.x_type}"

    def check(self, kernel: Callable[..., Any], *, pack: Callable[..., Any] | None = None) -> None:
        """Runs the case on a kernel, and raises AssertionError if the kernel fails it.

        The error gives the rule that was broken and `explain`'s diagnosis.

        Args:
            kernel: the function to test. It is called as `kernel(x, gate, up)`, `kernel(x, weight)` or, for a
                quantizer, `kernel(x, global_scale=g)`. It gets a keyword option only in cases about that
                option.
            pack: a function that arranges the weights beforehand, if the kernel has one. It gets the weights
                and any `bias`, and the kernel is then called as `kernel(x, packed)`.
        """
        __tracebackhide__ = True
        if not callable(kernel) or not (pack is None or callable(pack)):
            raise TypeError(f"kernel={kernel!r} and pack={pack!r} must be callable; pass the functions")
        if pack is not None and self._declared.op == "quantize":
            raise ValueError(f"{self} is a quantizer's case, which has no weights to pack; leave pack out")
        try:
            self._rule.body(Trial(self._declared, kernel, pack))
        except NonconformanceError as found:
            raise AssertionError(f"{self}: {self._rule.body.__doc__}\n{found}") from None


def _chosen(argument: str, given: Any, choices: Iterable[str]) -> list[str]:
    """Returns one name or several as a list, after checking them. A dtype stands for its name."""
    many = isinstance(given, Iterable) and not isinstance(given, str)
    names = [name if isinstance(name, str) else dtype_name(name) for name in (given if many else [given])]
    for name in names:
        check_choice(argument, name, choices)
    return list(dict.fromkeys(names))


def _check_sizes(**sizes: Any) -> None:
    for argument, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise ValueError(
                f"{argument}={size!r} must be a positive integer; leave it out for no restriction"
            )


def _cases(rules: list[Rule], x_types: list[str], supports: Any, library: str, **fields: Any) -> list[Case]:
    check_choice("library", library, LIBRARIES)
    supported = frozenset(_chosen("supports", supports, _features(rules)))
    if library not in GPU_LIBRARIES and (on_gpu := sorted(supported & {*_features(_gpu_cases.RULES)})):
        raise ValueError(
            f"supports has {on_gpu[0]!r}, which needs arrays on a GPU, but library={library!r}; "
            "use 'cupy' or 'torch-cuda'"
        )
    if not x_types:
        raise ValueError("x is empty, so nothing would be tested; name a type, such as 'bfloat16'")
    kinds = [Declaration(x_type=x, supports=supported, library=library, **fields) for x in x_types]
    return [Case(rule, declared) for declared in kinds for rule in rules if rule.applies(declared)]


def kernel_cases(
    op: str = "gate_up_swiglu",
    *,
    format: str = "nvfp4",
    x: Any = "bfloat16",
    supports: Iterable[str] = (),
    library: str = "numpy",
    m_multiple: int = 1,
    n_multiple: int = 1,
    k_multiple: int = 1,
    max_m: int | None = None,
) -> list[Case]:
    """Returns the conformance cases for a GEMM or fused SwiGLU kernel.

    The cases give the kernel only the inputs that are declared here.

    Args:
        op: the operation that the kernel computes: "gate_up_swiglu" or "gemm".
        format: the format of the weights.
        x: the type of x, or a list of types: "bfloat16", "float16", "float32", or a format that these weights
            take.
        supports: any of the options "bias", "limit", "alpha", "beta" and "expert_offsets"; "global_kind",
            "empty" and "strided" inputs; "deterministic" and "batch_invariant" bits; and on a GPU "streams",
            "graphs" and "large". Each adds cases.
        library: the array library of the kernel's inputs: "numpy", "torch", "torch-cuda" or "cupy".
        m_multiple: M, and each expert's share of it, is rounded up to a multiple of this.
        n_multiple: N is rounded up to a multiple of this.
        k_multiple: K is rounded up to a multiple of this, and always to one of the format's block.
        max_m: the most tokens that the kernel takes.
    """
    check_choice("op", op, ("gate_up_swiglu", "gemm"))
    check_choice("format", format, WEIGHT_FORMATS)
    _check_sizes(m_multiple=m_multiple, n_multiple=n_multiple, k_multiple=k_multiple)
    if max_m is not None:
        _check_sizes(max_m=max_m)
        if max_m % m_multiple:
            raise ValueError(f"max_m={max_m} is not a multiple of m_multiple={m_multiple}; round it down")
    x_types = _chosen("x", x, (*RESULT_DTYPES, *FORMATS[format].x_formats))
    multiples = (m_multiple, n_multiple, math.lcm(k_multiple, FORMATS[format].k_unit))
    fields = {"op": op, "format": format, "multiples": multiples, "max_m": max_m}
    return _cases(_KERNEL_RULES, x_types, supports, library, **fields)


def quantizer_cases(
    *,
    recipe: str | None = None,
    x: Any = "bfloat16",
    supports: Iterable[str] = (),
    library: str = "numpy",
    m_multiple: int = 1,
    k_multiple: int = 1,
) -> list[Case]:
    """Returns the conformance cases for an NVFP4 quantizer.

    The quantizer takes x and a `global_scale` to multiply by on decoding, and returns an NVFP4
    QuantizedTensor. The arguments that are not listed here are those of `kernel_cases`.

    Args:
        recipe: the recipe whose bytes the quantizer claims to produce, if any.
        supports: "amax" if it finds a global scale when given none, and "nan" if it takes NaN and Inf.
    """
    _check_sizes(m_multiple=m_multiple, k_multiple=k_multiple)
    fields = {
        "op": "quantize",
        "recipe": None if recipe is None else recipe_name(recipe, "nvfp4"),
        "multiples": (m_multiple, 1, math.lcm(k_multiple, BLOCK)),
    }
    return _cases(_quantizer_cases.RULES, _chosen("x", x, RESULT_DTYPES), supports, library, **fields)

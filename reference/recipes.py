"""How five libraries choose NVFP4 scales, each with its own order of float32 roundings.

In the formulas `g` is a global scale that the decoder multiplies by and `big_g` one that it divides by.
A block has the largest magnitude `b` and the rounded scale `s`. Every bracket matters.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from nvfp4.reference.formats import E2M1_MAX, E4M3_MAX, encode_e4m3

ONE = np.float32(1)
SIX = np.float32(E2M1_MAX)
SIXTH = ONE / SIX
FULL_RANGE = np.float32(E2M1_MAX * E4M3_MAX)
FLOAT32_MAX = np.finfo(np.float32).max


def arithmetic_dtype(dtype: str) -> str:
    """Returns the dtype that a recipe takes its input to have, since float64 is rounded to float32 first."""
    return "float32" if dtype == "float64" else dtype


def _round_to(x: Any, dtype: str) -> Any:
    return x.astype(dtype).astype(np.float32)


class Recipe(ABC):
    """One library's way to choose NVFP4 scales and codes.

    In its methods `dtype` is the `arithmetic_dtype` of the input, which only compressed-tensors rounds to.
    """

    global_kind: str
    keeps_negative_zero = False

    def global_scale(self, amax: np.float32, dtype: str) -> np.float32:
        """Returns the global scale, of this recipe's kind, for a tensor whose largest magnitude is `amax`."""
        return amax / FULL_RANGE if self.global_kind == "multiply" else FULL_RANGE / amax

    @abstractmethod
    def block_scales(self, b: np.ndarray, g: np.float32, dtype: str, /) -> np.ndarray:
        """Returns the E4M3 scale byte of each block."""

    @abstractmethod
    def normalize(self, x: np.ndarray, s: np.ndarray, g: np.float32, /) -> np.ndarray:
        """Returns the values that are then rounded to E2M1."""


class ModelOpt(Recipe):
    global_kind = "multiply"

    def block_scales(self, b: np.ndarray, g: np.float32, dtype: str) -> np.ndarray:
        ideal = b / (SIX * g)
        return encode_e4m3(np.where(ideal == 0, ONE, np.maximum(ideal, 2**-9)))

    def normalize(self, x: np.ndarray, s: np.ndarray, g: np.float32) -> np.ndarray:
        return x / (s * g)


class CompressedTensors(Recipe):
    global_kind = "divide"

    def global_scale(self, amax: np.float32, dtype: str) -> np.float32:
        return _round_to(_round_to(ONE / amax, dtype) * FULL_RANGE, dtype)

    def block_scales(self, b: np.ndarray, big_g: np.float32, dtype: str) -> np.ndarray:
        scales = encode_e4m3(big_g * _round_to(b / SIX, dtype))
        return np.where(scales == 0, encode_e4m3(0.125), scales)

    def normalize(self, x: np.ndarray, s: np.ndarray, big_g: np.float32) -> np.ndarray:
        return x / (s / big_g)


class TorchAO(Recipe):
    global_kind = "multiply"
    keeps_negative_zero = True

    def block_scales(self, b: np.ndarray, g: np.float32, dtype: str) -> np.ndarray:
        return encode_e4m3(np.maximum((b / SIX) / g, 2**-6))

    def normalize(self, x: np.ndarray, s: np.ndarray, g: np.float32) -> np.ndarray:
        return x * ((ONE / g) / s)


class TransformerEngine(Recipe):
    global_kind = "divide"

    def block_scales(self, b: np.ndarray, big_g: np.float32, dtype: str) -> np.ndarray:
        return encode_e4m3(b * (big_g * SIXTH))

    def normalize(self, x: np.ndarray, s: np.ndarray, big_g: np.float32) -> np.ndarray:
        return x * np.minimum(ONE / (s * (ONE / big_g)), FLOAT32_MAX)


class VLLM(Recipe):
    global_kind = "divide"

    def block_scales(self, b: np.ndarray, big_g: np.float32, dtype: str) -> np.ndarray:
        return encode_e4m3(big_g * (b * SIXTH))

    def normalize(self, x: np.ndarray, s: np.ndarray, big_g: np.float32) -> np.ndarray:
        step = s * (ONE / big_g)
        return x * (ONE / np.where(step == 0, np.float32(1e8), step))


RECIPES: dict[str, Recipe] = {
    "modelopt": ModelOpt(),
    "compressed_tensors": CompressedTensors(),
    "torchao": TorchAO(),
    "transformer_engine": TransformerEngine(),
    "vllm": VLLM(),
}

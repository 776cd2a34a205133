"""Tells ComfyUI's layers from ModelOpt's, which have the same names and often the same shapes."""

import json
from typing import Any, NamedTuple

import numpy as np

from nvfp4._api.swizzle import swizzled_shapes, unswizzle
from nvfp4._checkpoints import conventions
from nvfp4._checkpoints.faults import Fault, unsupported
from nvfp4._checkpoints.files import parse_object
from nvfp4._checkpoints.store import Store
from nvfp4._checkpoints.tensors import LayerTensors

_COMFY_MARK = "_quantization_metadata"
_COMFY_FORMATS = ("nvfp4", "mxfp8", "float8_e4m3fn", "float8_e5m2", "fp8")


class Arrangement(NamedTuple):
    """The order of a layer's codes within a byte, and of its block scales."""

    high_first: bool = False
    swizzled: bool = False


PLAIN = Arrangement()
# These are the values of `open_checkpoint`'s `convention`.
ARRANGEMENTS = {
    "modelopt": PLAIN,
    "modelopt-swizzled": Arrangement(swizzled=True),
    "comfyui": Arrangement(high_first=True, swizzled=True),
}
NAME_IT = "name the convention, as in open_checkpoint(path, convention='comfyui') or audit's --convention"


class Marks:
    """Finds how each layer of a checkpoint is arranged, from what the caller and the files say."""

    def __init__(self, store: Store, convention: str | None) -> None:
        self._store = store
        self._named = None if convention is None else ARRANGEMENTS[convention]
        self._has_settings = any(name.endswith(conventions.COMFY_SETTINGS) for name in store)
        self._tables: dict[str, dict[str, Any]] = {}

    def _metadata(self, layer: LayerTensors) -> dict[str, str]:
        return self._store.metadata(layer.name + layer.convention.weight)

    def _settings(self, layer: LayerTensors) -> Any:
        """Returns what ComfyUI's marks say about a layer, or None if they do not list it."""
        if layer.has(conventions.COMFY_SETTINGS):
            stored = layer.read(conventions.COMFY_SETTINGS, ("U8",)).tobytes()
            return parse_object(stored, layer.file(conventions.COMFY_SETTINGS), layer.name)
        if (text := self._metadata(layer).get(_COMFY_MARK)) is None:
            return None
        if text not in self._tables:
            table = parse_object(text.encode(), layer.file()).get("layers")
            self._tables[text] = table if isinstance(table, dict) else {}
        return self._tables[text].get(layer.name) or self._tables[text].get(
            layer.name.removeprefix("model.diffusion_model.")
        )

    def check_format(self, layer: LayerTensors) -> None:
        """Raises a fault if ComfyUI's marks give the layer a format that cannot be read."""
        settings = self._settings(layer)
        stated = settings if isinstance(settings, dict) else {"format": settings}
        if settings and (stated.get("format") not in _COMFY_FORMATS or stated.get("convrot")):
            raise unsupported(f"ComfyUI's format {json.dumps(settings)}", layer.file(), layer.name)

    def is_stated(self, layer: LayerTensors) -> bool:
        return self._named is not None or self._has_settings or _COMFY_MARK in self._metadata(layer)

    def arrangement(self, layer: LayerTensors) -> Arrangement:
        if layer.convention != conventions.MODELOPT or not self.is_stated(layer):
            return PLAIN
        if self._named is not None:
            return self._named
        if not self._has_settings and "modelopt" in self._metadata(layer).get("quantization_config", ""):
            detail = (
                "ModelOpt wrote ComfyUI's mark in this file, and does not record whether it swizzled the "
                f"scales; {NAME_IT}, choosing among {', '.join(ARRANGEMENTS)}"
            )
            raise Fault("unsupported", detail, layer.file(), layer.name)
        return ARRANGEMENTS["comfyui"]


def unswizzled(layer: LayerTensors, scales: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns a layer's swizzled block scales, which are bytes, in row-major order with this shape."""
    if len(shape) != 2 or scales.shape not in swizzled_shapes(shape):
        detail = f"the scales have shape {list(scales.shape)}, which is not {list(shape)} in 128x4 tiles"
        raise layer.fault("shape", detail, layer.convention.scales)
    return unswizzle(scales, shape, "scales")

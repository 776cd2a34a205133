"""Quantizes a float or FP8 checkpoint to NVFP4, holding one tensor at a time."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nvfp4._checkpoints import conventions, exports
from nvfp4._checkpoints.calibration import Inputs, input_scale, shortfalls
from nvfp4._checkpoints.destination import check_destination, check_spares, staged
from nvfp4._checkpoints.faults import unsupported
from nvfp4._checkpoints.files import DTYPES
from nvfp4._checkpoints.ignore import ignore_list
from nvfp4._checkpoints.layers import Layer
from nvfp4._checkpoints.loaders import misreadings
from nvfp4._checkpoints.model import Model
from nvfp4._checkpoints.pieces import Piece, pieces, usual_name
from nvfp4._checkpoints.selection import select
from nvfp4._checkpoints.sources import CONFIG, MODELOPT_CONFIG, Folder, Source
from nvfp4._checkpoints.values import float_flaws
from nvfp4._checkpoints.writer import Slot, Writer, write_json
from nvfp4.reference.quantization import finite_amax, quantize
from nvfp4.reference.tensor import QuantizedTensor

# Given a checkpoint and the names of some layers, this yields their experts' inputs, a few layers at a time.
Calibration = Callable[[Model, set[str]], Iterable[dict[str, list[Inputs]]]]

CONVENTIONS = {"compressed-tensors": conventions.COMPRESSED_TENSORS, "modelopt": conventions.MODELOPT}
_WEIGHT_FILES = (
    *(".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".gguf"),
    *(".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite"),
)


def _tensor(layer: Layer) -> str:
    return layer.name + layer.convention.weight


def _with_quantization(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a config in which `settings` take the place of all that an FP8 source said about itself."""

    def plain(part: dict[str, Any]) -> dict[str, Any]:
        stale = ("quantization_config", "compression_config")
        return {key: value for key, value in part.items() if key not in stale}

    text = {"text_config": plain(config["text_config"])} if config.get("text_config") else {}
    return plain(config) | text | {"quantization_config": settings}


def _amax(layer: Layer, values: np.ndarray) -> np.float32:
    """Returns the largest magnitude in `values`, or raises a fault if one is not finite in float32."""
    try:
        return finite_amax(values, check_finite=True)
    except ValueError:
        flaws = float_flaws(layer.floats(), len(layer.shape) == 3, "weights")
        beyond = layer.fault("infinite", "a weight is beyond the range of float32")
        raise next(iter(layer.faults(flaws, None)), beyond) from None


class Conversion:
    """A planned conversion of one checkpoint, which `run` carries out.

    The constructor refuses everything that can be refused without reading a tensor.

    Attributes:
        read_bytes, written_bytes: the total size of the source's tensors, and of the result's.
        warnings: what the user should know about the result.
        shortfalls: after `run`, the layers and experts that calibration gave too few tokens.
    """

    def __init__(
        self,
        source: Source,
        destination: Path,
        convention: str,
        include: Sequence[str],
        exclude: Sequence[str],
        overwrite: bool,
        method: str = "nearest",
        calibration: Calibration | None = None,
    ) -> None:
        self._method, self._calibration = method, calibration
        self.shortfalls: list[str] = []
        self._source = source
        self._destination = destination.expanduser().resolve()
        self._convention = CONVENTIONS[convention]
        self._overwrite = overwrite
        self._recipe = convention.replace("-", "_")
        if isinstance(source, Folder) and source.path.resolve().is_relative_to(self._destination):
            raise ValueError(f"{destination} holds the model that is being converted; name a new folder")
        check_destination(self._destination, overwrite)
        self._model = model = Model(source, lazy=False)
        self.selection = select(model, include, exclude)
        self._pieces = {
            _tensor(layer): list(pieces(layer, self._convention, model.model_type))
            for group in self.selection.groups
            for layer in group
        }
        # The result has one format, so the FP8 layers that are not quantized are written as floats.
        fp8 = [layer for layer in model.layers.values() if layer.format]
        self._decoded = {_tensor(layer): layer for layer in fp8 if _tensor(layer) not in self._pieces}
        self._fp8_scales = {
            name
            for layer in fp8
            for name in layer.tensors
            if name not in (_tensor(layer), layer.name + layer.convention.bias)
        }
        stated = model.config.get("dtype") or model.config.get("torch_dtype")
        self._float_dtype = {"float16": "F16", "float32": "F32"}.get(str(stated), "BF16")
        self._shards = self._plan_shards()
        self.read_bytes = sum(map(self._size, model.store))
        self.written_bytes = sum(slot.nbytes for slots in self._shards for slot in slots)
        self._side_files = [
            name
            for name in source.listing()
            if name not in (CONFIG, MODELOPT_CONFIG) and not name.endswith(_WEIGHT_FILES)
        ]
        files = (CONFIG, *source.weight_files(model.config), *model.store.files, *self._side_files)
        check_spares(self._destination, filter(None, map(source.fetch, files)))
        self._quantized = [piece.name for lists in self._pieces.values() for each in lists for piece in each]
        self._kept = [usual_name(model.layers[name], model.model_type) for name in self.selection.kept]
        self.warnings = self._warnings()

    def _warnings(self) -> list[str]:
        found = [f"{name} stays as floats, since {why}" for name, why in self.selection.forced.items()]
        if self._decoded:
            dtype = DTYPES[self._float_dtype].name
            found.append(
                f"the FP8 layers that are not quantized, {len(self._decoded)} in all, become {dtype}"
            )
        for name in self._source.unread(self._model.store.files):
            found.append(f"{name} is not among the model's files, and is left out")
        return found + misreadings(self._convention, self._quantized, self._kept, self._model.model_type)

    def _size(self, name: str) -> int:
        return self._model.store.entry(name).nbytes

    def _plan_shards(self) -> list[list[Slot]]:
        """Returns the tensors of each output shard. There is one shard for each of the source's."""
        store = self._model.store
        shards: dict[str, list[Slot]] = defaultdict(list)
        for name, shard in store.shards.items():
            entry = store.entry(name)
            if name in self._pieces:
                for piece in (piece for each in self._pieces[name] for piece in each):
                    shards[shard] += piece.slots() + [piece.input_slot()] * bool(self._calibration)
            elif name in self._decoded:
                shards[shard].append(Slot(name, self._float_dtype, entry.shape))
            elif entry.dtype not in DTYPES:
                raise unsupported(f"dtype {entry.dtype}, which {name} has,", entry.path)
            elif name not in self._fp8_scales:
                shards[shard].append(Slot(name, entry.dtype, entry.shape))
        return [shards[shard] for shard in sorted(shards)]

    def _quantize(self, values: np.ndarray, amax: np.float32, inputs: list[Inputs]) -> QuantizedTensor:
        if values.ndim == 2 or self._method != "hessian":
            options = inputs[0].options(self._method)
            # The values have been checked, but "hessian" takes nobody's word for that.
            return quantize(
                values, recipe=self._recipe, amax=amax, check_finite="hessian" in options, **options
            )
        experts = [self._quantize(each, amax, [own]) for each, own in zip(values, inputs, strict=True)]
        codes, scales = np.stack([q.codes for q in experts]), np.stack([q.scales for q in experts])
        return replace(experts[0], codes=codes, scales=scales)

    def _write_piece(self, writer: Writer, piece: Piece, q: QuantizedTensor, inputs: list[Inputs]) -> None:
        for slot, tensor in zip(piece.slots(), piece.tensors(q), strict=True):
            writer.write(slot.name, tensor)
        if self._calibration:
            writer.write(piece.input_slot().name, np.asarray(input_scale(inputs, self._recipe)))
            self.shortfalls += shortfalls(piece.name, inputs)

    def _write_layer(
        self, writer: Writer, layer: Layer, shared: np.float32 | None, inputs: list[Inputs] | None
    ) -> None:
        """Quantizes and writes a layer. `shared` is its group's largest magnitude, or None if it is alone."""
        values = layer.floats()
        inputs = inputs or [Inputs()] * (len(values) if values.ndim == 3 else 1)
        for each in self._pieces[_tensor(layer)]:
            amax = max(_amax(layer, values[piece.part]) for piece in each) if shared is None else shared
            for piece in each:
                own = [inputs[piece.part[0]]] if piece.part else inputs
                self._write_piece(writer, piece, self._quantize(values[piece.part], amax, own), own)

    def _write_layers(self, writer: Writer, advance: Callable[[int], object]) -> None:
        """Writes the layers in the order in which calibration reaches them, and then those it does not."""
        waiting = {layer.name: group for group in self.selection.groups for layer in group}
        largest: dict[str, np.float32] = {}

        def write(name: str, inputs: list[Inputs] | None) -> None:
            layer, group = self._model.layers[name], waiting.pop(name)
            if len(group) > 1 and name not in largest:  # Reading a group twice is cheaper than holding it.
                amax = max(_amax(each, each.floats()) for each in group)
                largest.update((each.name, amax) for each in group)
            self._write_layer(writer, layer, largest.get(name), inputs)
            advance(self._size(_tensor(layer)))

        for seen in self._calibration(self._model, set(waiting)) if self._calibration else ():
            while seen:
                write(*seen.popitem())
        for name in list(waiting):
            write(name, None)

    def _write_other(self, writer: Writer, name: str) -> None:
        if layer := self._decoded.get(name):
            values = layer.floats().astype(DTYPES[self._float_dtype])
            writer.write(name, values.swapaxes(1, 2) if layer.transposed else values)
        elif name not in self._fp8_scales:
            writer.write(name, self._model.store[name])

    def _write_side_files(self, folder: Path) -> None:
        for name in self._side_files:
            shutil.copyfile(self._source.require(name), folder / name)
        ignore = ignore_list(self._convention, self._kept, self._quantized, self._model.config)
        settings = exports.quantization_config(self._convention, ignore, calibrated=bool(self._calibration))
        write_json(folder / CONFIG, _with_quantization(self._model.config, settings))
        if self._convention == conventions.MODELOPT:
            write_json(folder / MODELOPT_CONFIG, exports.modelopt_config(ignore, bool(self._calibration)))

    def run(self, advance: Callable[[int], object]) -> None:
        """Writes the new checkpoint, and calls `advance` with the size of each source tensor that is done.

        Those sizes add up to `read_bytes`.
        """
        store = self._model.store
        with staged(self._destination, self._overwrite, self.written_bytes) as folder:
            self._write_side_files(folder)
            writer = Writer(folder, self._shards)
            self._write_layers(writer, advance)
            for name in store:
                if name not in self._pieces:
                    self._write_other(writer, name)
                    advance(self._size(name))
            writer.check_complete()

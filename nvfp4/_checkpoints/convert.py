"""Quantizes a float checkpoint to NVFP4, holding one tensor at a time."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from nvfp4._checkpoints import conventions, exports
from nvfp4._checkpoints.destination import check_destination, staged
from nvfp4._checkpoints.faults import unsupported
from nvfp4._checkpoints.files import DTYPES
from nvfp4._checkpoints.layers import Layer
from nvfp4._checkpoints.model import Model
from nvfp4._checkpoints.selection import select
from nvfp4._checkpoints.sources import CONFIG, MODELOPT_CONFIG, Folder, Source
from nvfp4._checkpoints.values import float_flaws
from nvfp4._checkpoints.writer import Slot, Writer, write_json
from nvfp4.reference.quantization import finite_amax, quantize

CONVENTIONS = {"compressed-tensors": conventions.COMPRESSED_TENSORS, "modelopt": conventions.MODELOPT}
_WEIGHT_FILES = (
    *(".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".gguf"),
    *(".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite"),
)


def _tensor(layer: Layer) -> str:
    return layer.name + layer.convention.weight


def _floats(layer: Layer) -> np.ndarray:
    """Reads a layer's float weight, and returns a view of it as [N, K] or [E, N, K]."""
    values = layer.read(layer.convention.weight)
    return values.swapaxes(1, 2) if layer.transposed else values


def _amax(layer: Layer, values: np.ndarray) -> np.float32:
    """Returns the largest magnitude in `values`, or raises a fault if one is not finite in float32."""
    try:
        return finite_amax(values, check_finite=True)
    except ValueError:
        flaws = float_flaws(_floats(layer), layer.convention == conventions.FLOAT_STACK, "weights")
        beyond = layer.fault("infinite", "a weight is beyond the range of float32")
        raise next(iter(layer.faults(flaws, None)), beyond) from None


class Conversion:
    """A planned conversion of one float checkpoint, which `run` carries out.

    The constructor refuses everything that can be refused without reading a tensor.

    Attributes:
        read_bytes, written_bytes: the total size of the source's tensors, and of the result's.
    """

    def __init__(
        self,
        source: Source,
        destination: Path,
        convention: str,
        include: Sequence[str],
        exclude: Sequence[str],
        overwrite: bool,
    ) -> None:
        self._source = source
        self._destination = destination.expanduser().resolve()
        self._convention = CONVENTIONS[convention]
        self._overwrite = overwrite
        self._recipe = convention.replace("-", "_")
        if isinstance(source, Folder) and source.path.resolve().is_relative_to(self._destination):
            raise ValueError(f"{destination} holds the model that is being converted; name a new folder")
        check_destination(self._destination, overwrite)
        self._model = Model(source)
        self.selection = select(self._model, include, exclude)
        self._pieces = {
            _tensor(layer): list(exports.pieces(layer, self._convention))
            for group in self.selection.groups
            for layer in group
        }
        self._shards = self._plan_shards()
        self.read_bytes = sum(map(self._size, self._model.store))
        self.written_bytes = sum(slot.nbytes for slots in self._shards for slot in slots)
        self._side_files = [
            name for name in source.listing() if name != CONFIG and not name.endswith(_WEIGHT_FILES)
        ]

    def _size(self, name: str) -> int:
        entry = self._model.store.entry(name)
        return entry.stop - entry.start

    def _plan_shards(self) -> list[list[Slot]]:
        """Returns the tensors of each output shard. There is one shard for each of the source's."""
        store = self._model.store
        shards: dict[str, list[Slot]] = defaultdict(list)
        for name, shard in store.shards.items():
            entry = store.entry(name)
            if name in self._pieces:
                shards[shard] += [
                    s for pieces in self._pieces[name] for piece in pieces for s in piece.slots()
                ]
            elif entry.dtype in DTYPES:
                shards[shard].append(Slot(name, entry.dtype, entry.shape))
            else:
                raise unsupported(f"dtype {entry.dtype}, which {name} has,", entry.path)
        return [shards[shard] for shard in sorted(shards)]

    def _write_layer(self, writer: Writer, layer: Layer, shared: np.float32 | None) -> None:
        """Quantizes and writes a layer. `shared` is its group's largest magnitude, or None if it is alone."""
        values = _floats(layer)
        for pieces in self._pieces[_tensor(layer)]:
            amax = max(_amax(layer, values[piece.part]) for piece in pieces) if shared is None else shared
            for piece in pieces:
                q = quantize(values[piece.part], recipe=self._recipe, amax=amax, check_finite=False)
                for slot, tensor in zip(piece.slots(), piece.tensors(q), strict=True):
                    writer.write(slot.name, tensor)

    def _write_side_files(self, folder: Path) -> None:
        for name in self._side_files:
            if (path := self._source.fetch(name)) is None:
                raise ValueError(f"{self._source.describe(name)} is listed, but could not be read; try again")
            shutil.copyfile(path, folder / name)
        kept = self.selection.kept
        # A tied lm_head has no tensor of its own, but is a linear layer all the same.
        heads = [
            f"{name.partition('model.embed_tokens')[0]}lm_head"
            for name in kept
            if ".model.embed_tokens" in name
        ]
        ignore = list(dict.fromkeys(["lm_head", *heads, *kept]))
        settings = exports.quantization_config(self._convention, ignore)
        write_json(folder / CONFIG, self._model.config | {"quantization_config": settings})
        if self._convention == conventions.MODELOPT:
            write_json(folder / MODELOPT_CONFIG, exports.modelopt_config(ignore))

    def run(self, advance: Callable[[int], object]) -> None:
        """Writes the new checkpoint, and calls `advance` with the size of each source tensor that is done.

        Those sizes add up to `read_bytes`.
        """
        store = self._model.store
        with staged(self._destination, self._overwrite, self.written_bytes) as folder:
            self._write_side_files(folder)
            writer = Writer(folder, self._shards)
            for group in self.selection.groups:
                # Reading a group twice is cheaper than holding it.
                shared = max(_amax(layer, _floats(layer)) for layer in group) if len(group) > 1 else None
                for layer in group:
                    self._write_layer(writer, layer, shared)
                    advance(self._size(_tensor(layer)))
            for name in store:
                if name not in self._pieces:
                    writer.write(name, store[name])
                    advance(self._size(name))
            writer.check_complete()

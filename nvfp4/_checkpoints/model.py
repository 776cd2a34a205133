"""Works out how a checkpoint's layers fit together: experts into stacks, and projections into blocks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from nvfp4._checkpoints import conventions, namings
from nvfp4._checkpoints.arrangements import Marks
from nvfp4._checkpoints.faults import Fault, unsupported
from nvfp4._checkpoints.files import AGAIN
from nvfp4._checkpoints.gating import expert_count, is_ungated, settings_for
from nvfp4._checkpoints.layers import Layer
from nvfp4._checkpoints.schemes import read_config
from nvfp4._checkpoints.sources import Source
from nvfp4._checkpoints.store import Store

_EXPERT = re.compile(r"((?:.+\.)?experts)\.(\d{1,9})\.([^.]+)")
_MAX_EXPERTS = 1 << 16  # Without a limit, one wrong number could fill the memory with names.
_NAMINGS = (namings.SEPARATE, namings.FUSED, namings.NUMBERED, namings.GRANITE, namings.OPENAI)
_GPT_OSS = (conventions.GPT_OSS, conventions.OPENAI)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Model:
    """A checkpoint's config, layers and blocks, which are found from the tensors' names alone.

    A *projection* is a stored layer, or a name such as `mlp.experts.up_proj` for that layer of every expert.
    """

    def __init__(
        self, source: Source, convention: str | None = None, tolerant: bool = False, lazy: bool = True
    ) -> None:
        """`convention` is that of `open_checkpoint`, and `tolerant` and `lazy` are those of `Store`."""
        self.label = source.label
        self.config, self.scheme = read_config(source)
        self.model_type = str(self.config.get("model_type") or "")
        self.store = Store(source, source.weight_files(self.config), tolerant, lazy)
        marks = Marks(self.store, convention)
        hidden_size = settings_for(self.config, "").get("hidden_size")
        self.layers = {
            name: Layer(name, found, self.store, self.scheme, marks, hidden_size)
            for name, found in conventions.find_layers(self.store).items()
        }
        self._stacks: set[str] = set()
        self._counts: dict[str, int] = defaultdict(int)
        for name in self.layers:
            if match := _EXPERT.fullmatch(name):
                self._stacks.add(f"{match[1]}.{match[3]}")
                self._counts[match[1]] = max(self._counts[match[1]], int(match[2]) + 1)

    def has(self, projection: str) -> bool:
        return projection in self.layers or projection in self._stacks

    def roll_call(self, projection: str) -> tuple[list[Layer], list[Fault]]:
        """Returns the stored layers that make up a projection, and a fault for each that is absent."""
        prefix, _, last = projection.rpartition(".")
        names = [projection]
        if projection not in self.layers and prefix in self._counts:
            count = max(self._counts[prefix], expert_count(settings_for(self.config, prefix)))
            if count > _MAX_EXPERTS:
                return [], [Fault("damaged", f"it claims {count:,} experts; {AGAIN}", self.label, projection)]
            names = [f"{prefix}.{expert}.{last}" for expert in range(count)]
        absent = [name for name in names if name not in self.layers]
        faults = [Fault("missing", f"the layer is missing; {AGAIN}", self.label, name) for name in absent]
        return [self.layers[name] for name in names if name in self.layers], faults

    def members(self, projection: str) -> list[Layer]:
        """Returns the stored layers that make up a projection, or raises a fault if one is absent."""
        members, faults = self.roll_call(projection)
        if faults:
            raise faults[0]
        return members

    def _projections_at(self, prefix: str) -> list[str] | None:
        for naming in _NAMINGS:
            names = [join(prefix, last) for last in naming]
            found = [self.has(name) for name in names]
            # A lone gate_proj gates attention, and the other pairs are MLPs with no gate.
            if {
                namings.SEPARATE: found[0] and sum(found) > 1,
                namings.FUSED: found[0],
                namings.NUMBERED: found[1] and sum(found) > 1,
                namings.GRANITE: all(found),
                namings.OPENAI: names[0] in self.layers and self.layers[names[0]].convention in _GPT_OSS,
            }[naming]:
                return names
        for naming in namings.UNGATED:
            names = [join(prefix, last) for last in naming]
            if self.has(names[0]) and is_ungated(settings_for(self.config, prefix)):
                return names
        return None

    def projections(self, block: str) -> list[str] | None:
        """Returns the names of the projections that a block should have, or None if it is no block."""
        return self._projections_at(block) or self._projections_at(join(block, "experts"))

    def blocks(self) -> list[str]:
        stored = (name for name in self.layers if not _EXPERT.fullmatch(name))
        blocks = set()
        for prefix in {name.rpartition(".")[0] for name in (*stored, *self._stacks)}:
            if self._projections_at(prefix):
                parent, _, last = prefix.rpartition(".")
                blocks.add(parent if last == "experts" and not self._projections_at(parent) else prefix)
        return sorted(blocks, key=conventions.natural_order)

    def family(self, projection: str) -> str:
        """Returns the model_type. Where no config states it, gpt-oss is recognised by its tensor names."""
        stated = str(settings_for(self.config, projection).get("model_type") or "")
        layer = self.layers.get(projection)
        if layer is None or stated.startswith("gpt_oss"):
            return stated
        if layer.convention in _GPT_OSS or (layer.convention.stacked and layer.has("_bias")):
            if stated:
                what = f"gpt-oss's layout under model_type {stated!r}, whose row order is not known,"
                raise unsupported(what, self.label, projection)
            return "gpt_oss"
        return stated


def check_alike(members: Sequence[Layer], descriptions: Sequence[str]) -> list[Fault]:
    """Returns a fault for each expert whose description differs from the most common one."""
    usual = max(dict.fromkeys(descriptions), key=descriptions.count)
    return [
        layer.fault("shape", f"it is {own}, but the other experts are {usual}")
        for layer, own in zip(members, descriptions, strict=True)
        if own != usual
    ]


def is_fused(names: Iterable[str]) -> bool:
    """Returns whether the first of a block's projections holds both gate and up."""
    naming = tuple(name.rpartition(".")[2] for name in names)
    return len(naming) == 2 and naming not in namings.UNGATED


def check_chain(shapes: Mapping[str, tuple[int, ...]], file: str) -> None:
    """Raises a fault unless the shapes of a block's projections, in their naming's order, fit together."""
    for name, shape in shapes.items():
        if len(shape) not in (2, 3):
            raise Fault("shape", f"it has shape {list(shape)}, and is not a matrix; {AGAIN}", file, name)
    (first, (*experts, n, k)), *others = shapes.items()
    if is_fused(shapes) and n % 2:
        raise Fault("shape", f"it has {n} rows, which do not split into gate and up; {AGAIN}", file, first)
    needed = [(*experts, n, k)] * (len(others) - 1) + [(*experts, k, n // 2 if is_fused(shapes) else n)]
    for (name, shape), expected in zip(others, needed, strict=True):
        if shape != expected:
            detail = (
                f"it has shape {list(shape)}, but {first} has {[*experts, n, k]} and needs {list(expected)}"
            )
            raise Fault("shape", f"{detail}; {AGAIN}", file, name)

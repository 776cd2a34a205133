"""Works out which stored layers make up each parameter of a float model."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from nvfp4._checkpoints import namings
from nvfp4._checkpoints.model import Model, join
from nvfp4.torch._layout import linear_names, stack_names

_EXPERT_NUMBER = re.compile(r"(?<=experts)\.\d+(?=\.[^.]+$)")


class Origin(NamedTuple):
    """Where a parameter's values are stored.

    Attributes:
        projections: the checkpoint's projections whose rows it holds, in order.
        native: whether transformers would find them too.
        converter: transformers' `WeightConverter`, if that does more than stack experts and join rows.
            Each projection is then one stored layer, and `patterns` has the pattern that it matches.
    """

    projections: list[str]
    native: bool
    converter: Any = None
    patterns: Sequence[str] = ()


def _other_names(model: nn.Module) -> Iterator[tuple[str, tuple[str, int]]]:
    """Yields the other keys that exporters give to projections, with the parameter and place of each."""
    for name, module in model.named_modules(remove_duplicate=False):
        own = [f"{each}.weight" for each in linear_names(module) or ()] or stack_names(module)
        if not own:
            continue
        fused = len(own) == 2 and own[0].startswith((namings.GATE_UP, namings.GRANITE[0]))
        places = [(own[0], 0), (own[0], 1), (own[1], 0)] if fused else [(each, 0) for each in own]
        for naming in (namings.SEPARATE, namings.NUMBERED):
            for last, (parameter, place) in zip(naming[-len(places) :], places, strict=True):
                yield join(name, f"{last}.weight"), (join(name, parameter), place)
        if len(places) == 3:
            yield join(name, f"{namings.GATE_UP}.weight"), (join(name, own[0]), 0)


def keeps_rows(converter: Any, dimensions: int) -> bool:
    """Returns whether a converter only stacks experts and joins rows, which 4-bit bytes survive."""
    for op in converter.operations:
        kind, axis = type(op).__name__, getattr(op, "dim", 0) % dimensions
        # The reader gives a stack as [E, N, K] whichever way it is stored, which takes care of a Transpose.
        if (kind, dimensions, axis) not in (
            ("MergeModulelist", 3, 0),
            ("Concatenate", dimensions, dimensions - 2),
            ("Transpose", 3, 0),
        ):
            return False
    return len(converter.target_patterns) == 1


class _Renamer:
    """Renames a checkpoint's keys as transformers does. For any other model it leaves them as they are."""

    def __init__(self, model: nn.Module, transforms: Sequence[Any]) -> None:
        self.prefix = getattr(model, "base_model_prefix", None)
        self.converters = [each for each in transforms if hasattr(each, "operations")]
        self.renamings = [each for each in transforms if not hasattr(each, "operations")]

    def find(self, key: str, known: dict[str, Any], convert: bool) -> tuple[str, Any, str] | None:
        """Returns the name in `known` that a key has, and any converter and pattern that lead there."""
        if self.prefix is None:
            return (key, None, "") if key in known else None
        from transformers.core_model_loading import rename_source_key

        for renamings, converters in (self.renamings, self.converters if convert else []), ([], []):
            name, pattern = rename_source_key(key, renamings, converters, self.prefix, known)
            if name in known:
                converter = next((each for each in converters if pattern in each.source_patterns), None)
                return name, converter, pattern
        return None


def find_origins(model: nn.Module, files: Model, transforms: Sequence[Any]) -> dict[str, Origin]:
    """Returns the origin of each parameter that is made of stored layers, under these `transforms`."""
    renamer = _Renamer(model, transforms)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    others = dict(_other_names(model))
    places: dict[str, dict[int, str]] = defaultdict(dict)
    origins: dict[str, Origin] = {}
    for layer in files.layers:
        projection = _EXPERT_NUMBER.sub("", layer)
        keys = f"{layer}.weight", layer  # A stack is a parameter of its own, and not a layer's weight.
        if found := next(filter(None, (renamer.find(key, parameters, True) for key in keys)), None):
            name, converter, pattern = found
            dimensions = parameters[name].ndim
            source = projection if dimensions == 3 else layer
            if converter and not (
                keeps_rows(converter, dimensions) and not re.search(r"\.\d+\.[^.]+$", source)
            ):
                origin = origins.setdefault(name, Origin([], True, converter, []))
                origins[name] = Origin(
                    [*origin.projections, layer], True, converter, [*origin.patterns, pattern]
                )
                continue
            places[name][converter.source_patterns.index(pattern) if converter else 0] = source
            origins[name] = Origin([], True)
            continue
        for source in dict.fromkeys([layer, projection]):
            if found := renamer.find(f"{source}.weight", others, False):
                name, place = others[found[0]]
                places[name][place] = source
                origins[name] = Origin([], False)
                break
    for name, sources in places.items():
        origins[name].projections.extend(sources[place] for place in sorted(sources))
    return origins

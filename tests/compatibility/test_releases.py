"""Whatever a release offered still works, and whatever it stored still opens with the same values."""

import json

import numpy as np
import pytest

from nvfp4.cli import main
from tests.compatibility import stored, surface

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def each(file, section):
    """One case for each entry that any release has in this section."""
    cases = [
        pytest.param(release, name, expected, id=f"{release.name}-{name}")
        for release in sorted(stored.RELEASES.iterdir())
        for name, expected in json.loads((release / f"{file}.json").read_bytes())[section].items()
    ]
    assert cases
    return pytest.mark.parametrize(("release", "name", "expected"), cases)


def breaks(old, new):
    """The ways in which a call that suited the parameters `old` could fail or change under `new`."""
    now = {name: (kind, default) for name, kind, default in new}
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in (each_kind for each_kind, _ in now.values()):
                yield f"*{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif kind in POSITIONAL and (now[name][0] != kind or new[position][0] != name):
            yield f"{name} has moved"
        elif default not in (surface.REQUIRED, now[name][1]):
            yield f"{name} has another default"
    for name in now.keys() - {name for name, _, _ in old}:
        if now[name][1] == surface.REQUIRED and not now[name][0].startswith("VAR_"):
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y=1, z=0, *, k=2, j=3: 0, []),
        (lambda x, y=1: 0, ["k is gone"]),
        (lambda x, *, y=1, k=2: 0, ["y has moved"]),
        (lambda x, y=1, *, k=3: 0, ["k has another default"]),
        (lambda x, y=1, *, k=2, j: 0, ["j is new and required"]),
    ],
)
def test_each_kind_of_break_is_noticed(function, expected):
    old = surface.parameters(lambda x, y=1, *, k=2: 0)
    assert list(breaks(old, surface.parameters(function))) == expected


@each("surface", "modules")
def test_names_and_parameters(release, name, expected):
    pytest.importorskip(name)
    found = surface.names(name)
    assert not expected.keys() - found.keys()
    assert not [f"{key}: {why}" for key, old in expected.items() if old for why in breaks(old, found[key])]


@each("surface", "commands")
def test_command_options(release, name, expected):
    found = surface.commands()[name]
    for option, old in expected.items():
        new = found[option]
        assert (new["nargs"], new["default"]) == (old["nargs"], old["default"]), option
        assert new["choices"] is None or set(old["choices"] or ["anything"]) <= set(new["choices"]), option
    assert all(expected.get(option, {}).get("required") for option, new in found.items() if new["required"])


@each("contents", "pickles")
def test_pickles(release, name, expected):
    assert stored.of_pickle(release / f"pickles/{name}.pickle") == expected


@each("contents", "state_dicts")
def test_state_dicts(release, name, expected):
    torch = pytest.importorskip("torch")
    module = stored.new_module(name, lambda *shape: np.ones(shape, np.float32))
    module.load_state_dict(torch.load(release / f"state_dicts/{name}.pt"))
    assert stored.of_module(module) == expected


@each("contents", "folders")
def test_folders_open_without_torch(release, name, expected):
    assert stored.of_folder(release / "models" / name) == expected
    assert main(["audit", str(release / "models" / name)]) == 0


@each("contents", "models")
def test_folders_load_as_models(release, name, expected):
    pytest.importorskip("transformers")
    model, _ = pytest.importorskip("nvfp4.torch").load_model(release / "models" / name)
    assert stored.of_state(model.state_dict()) == expected

"""Writes docs/api.md from the public names' signatures and docstrings. It needs torch.

Annotations and argparse's own usage text are left out, because they print differently in each Python version.
"""

import argparse
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from nvfp4.cli import _parser
from tests.compatibility.surface import MODULES

COMMAND = "python -m docs.make_api"
_HEAD = f"""\
# API

This page lists every public name and command, with the first sentence of its documentation. `help()` and
`--help` give the rest, and [Usage](usage.md) is the place to start. Classes such as `Checkpoint`,
`PackedWeights` and `Plan` are made by the library's functions, and you do not construct them yourself.

`{COMMAND}` generates this page from the code, so do not edit it by hand.
"""


def first_sentence(docstring: str | None) -> str:
    """Returns the text up to the first full stop that ends a word and is outside backticks."""
    paragraph = " ".join(inspect.cleandoc(docstring or "").split("\n\n")[0].split())
    sentence = re.match(r"(?:`[^`]*`|[^`])*?(?<!\.)\.(?= |$)", paragraph)
    return sentence[0] if sentence else paragraph


def _signature(function: Callable[..., Any]) -> str:
    """Returns the parameters in parentheses, without `self`, private fields or annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self" and p.name[0] != "_"]
    return str(inspect.Signature(bare))


def _entry(usage: str, docstring: str | None, indent: str = "") -> str:
    sentence = first_sentence(docstring)
    return f"{indent}- `{usage}`" + (f"\\\n{indent}  {sentence}" if sentence else "")


def _class(name: str, cls: type, public: list[Any]) -> Iterator[str]:
    """Yields a class and its methods and properties. Those of a public base class are listed only there."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("nvfp4")]
    constructed = any("__init__" in vars(base) or "__new__" in vars(base) for base in ours)
    yield _entry(f"class {name}{_signature(cls) if constructed else ''}", cls.__doc__)
    members: dict[str, Any] = {}
    for base in reversed(ours):
        if base is not cls and base in public:
            yield f"  - It also has the members of `{base.__name__}`."
            members.clear()
        else:
            members |= {key: value for key, value in vars(base).items() if not key.startswith("_")}
    for key, value in members.items():
        if isinstance(value, property | cached_property):
            yield _entry(f".{key}", value.__doc__, "  ")
        elif inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
            yield _entry(f".{key}{_signature(getattr(cls, key))}", value.__doc__, "  ")


def _module(module_name: str) -> Iterator[str]:
    module = importlib.import_module(module_name)
    yield f"## {module_name}\n\n{first_sentence(module.__doc__)}\n"
    public = {name: getattr(module, name) for name in module.__all__}
    for name, value in sorted(public.items(), key=lambda item: (inspect.isclass(item[1]), item[0])):
        if inspect.isclass(value):
            yield from _class(name, value, list(public.values()))
        elif callable(value):
            yield _entry(name + _signature(value), value.__doc__)
        else:
            yield _entry(name, value.__doc__ if inspect.ismodule(value) else None)
    yield ""


def _argument(action: argparse.Action) -> str:
    choices = "{" + ",".join(map(str, action.choices)) + "}" if action.choices else None
    value = f"{action.metavar or choices or action.dest.upper()}{' ...' if action.nargs == '+' else ''}"
    usage = " ".join([*action.option_strings[-1:], *([] if action.nargs == 0 else [value])])
    return usage if action.required else f"[{usage}]"


def _commands(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    """Yields each command that has no subcommands of its own."""
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    for group in groups:
        for subcommand, subparser in group.choices.items():
            yield from _commands(f"{name} {subcommand}", subparser)
    if not groups:
        shown = [a for a in parser._actions if a.dest != "help" and a.help != argparse.SUPPRESS]
        yield _entry(" ".join([name, *map(_argument, shown)]), parser.description)


def page() -> str:
    """Returns the text of docs/api.md."""
    modules = [line for module_name in MODULES for line in _module(module_name)]
    return "\n".join([_HEAD, *modules, "## Commands\n", *_commands("nvfp4", _parser()), ""])


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")

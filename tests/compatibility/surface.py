"""Describes the public names, their parameters and the command's options, as JSON."""

import argparse
import dataclasses
import importlib
import inspect

MODULES = [
    "nvfp4",
    "nvfp4.reference",
    "nvfp4.reference.emulator",
    "nvfp4.layout",
    "nvfp4.testing",
    "nvfp4.torch",
]
REQUIRED = "<required>"


def parameters(function):
    """Each parameter's name, kind and default, in order."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, REQUIRED if p.default is p.empty else repr(p.default)] for p in found]


def _members(cls):
    """The public methods, properties and fields that our own classes give it, and how it is constructed."""
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    members = {name: None for name in fields if not name.startswith("_")}
    for base in reversed([base for base in cls.__mro__ if base.__module__.startswith("nvfp4")]):
        for name in vars(base):
            value = getattr(cls, name, None)
            if not name.startswith("_") or name in ("__init__", "__call__", "__getitem__"):
                routine = inspect.isfunction(value) or inspect.ismethod(value)
                members[name] = parameters(value) if routine else None
    return members


def names(module_name):
    """Maps each dotted name to its parameters, or to None if it is not a function."""
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        value = getattr(module, name)
        found[name] = parameters(value) if inspect.isfunction(value) else None
        if inspect.isclass(value):
            found |= {f"{name}.{member}": described for member, described in _members(value).items()}
    return found


def commands():
    """Maps each subcommand to its arguments."""
    from nvfp4.cli import _parser

    (subcommands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        command: {
            name: {
                "nargs": action.nargs,
                "default": repr(action.default),
                "required": action.required,
                "choices": None if action.choices is None else sorted(map(str, action.choices)),
            }
            for action in parser._actions
            for name in action.option_strings or [action.dest]
        }
        for command, parser in subcommands.choices.items()
    }

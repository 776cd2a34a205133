"""What the commands that run a whole model share."""

import argparse
from importlib.util import find_spec
from types import ModuleType


def _context(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 2")
    return int(text)


def add_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--context", type=_context, default=2048, help="tokens in each window of text (default: %(default)s)"
    )
    sub.add_argument("--device", help="where the model runs (default: cuda if there is a GPU, or else cpu)")


def torch_commands() -> ModuleType:
    """Imports the code that runs models, which the other commands neither need nor wait for."""
    if missing := [name for name in ("torch", "transformers", "accelerate") if not find_spec(name)]:
        raise RuntimeError(f"running a model needs {' and '.join(missing)}; install nvfp4's torch extra")
    from nvfp4.torch import _commands

    return _commands

"""List, draw and trace layouts, and diagnose epilogues."""

import argparse
import inspect
import json
from pathlib import Path
from typing import Any

from nvfp4 import layout
from nvfp4.cuda_kernels.host.families import FAMILIES
from nvfp4.layout._designs import INSTRUCTIONS
from nvfp4.layout._names import BUILDERS, parse, usage
from nvfp4.layout._tensor_memory import LOADS

SPELLING = "such as mma:a,e2m1 or wmma_gfx12.T:float16; see `nvfp4 layout list`"
_ANSWERS = (
    *("name", "shape", "threads", "values_per_subtile", "pairs_in_thread", "contiguous"),
    *("sixteen_contiguous", "whole_microblock", "subtiles_per_microblock"),
)


def _two(text: str, separator: str) -> tuple[int, int]:
    first, _, second = text.partition(separator)
    if not (first.strip().isdecimal() and second.strip().isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not two whole numbers, such as 0{separator}16")
    return int(first), int(second)


def _condition(text: str) -> tuple[str, list[int]]:
    name, _, values = text.partition("=")
    if not all(value.strip().isdecimal() for value in values.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a field and its values, such as lane=0,1")
    return name, [*map(int, values.split(","))]


def add_save(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the picture as .png, .svg or .pdf")


def _list() -> int:
    """Name the layouts, with their arguments and defaults."""
    for name, builder in BUILDERS.items():
        print(f"{usage(name)}\n    {(inspect.getdoc(builder) or '').partition(chr(10))[0]}")
    print("\nArguments may be left out, or given in order with no names. NAME.T is the transposed matrix.")
    return 0


def _show(
    name: str,
    trace: list[tuple[int, int]],
    where: list[tuple[str, list[int]]],
    save: Path | None,
    **view: Any,
) -> int:
    """Print a layout or save its picture, and trace cells."""
    shown = parse(name)
    traces = [shown.trace(*cell) for cell in trace]
    fields = {field: [n for other, values in where if other == field for n in values] for field, _ in where}
    picture = shown.draw(fields or trace or None, **view)
    if save:
        picture.save(save)
    print(f"Saved {save}" if save else picture, *traces, sep="\n")
    return 0


def _epilogue(
    backend: str | None, tile: str | None, thread: int, as_json: bool, save: Path | None, **design: Any
) -> int:
    """Say which thread holds which SwiGLU values, in one of our kernels or in a design of yours."""
    design = {name: value for name, value in design.items() if value is not None}
    if backend and design:
        flag = next(iter(design)).replace("_", "-")
        raise ValueError(f"--{flag} describes a design, but {backend} has its own; use --instruction instead")
    if not backend and not tile:
        raise ValueError("a design needs the accumulator's size; pass --tile MxN, such as 128x128")
    found = layout.epilogue(backend, tile) if backend else layout.epilogue_design(tile=tile or "", **design)
    positions = found.positions(thread).tolist()
    if save:
        found.draw(positions or None).save(save)
    if as_json:
        token, output = positions[0] if positions else (0, 0)
        own = {"thread": thread, "positions": positions}
        own["sharing"] = found.sharing(token, found.locate(token, output).microblock)
        print(json.dumps({name: getattr(found, name) for name in _ANSWERS} | own))
        return 0
    print(found.report(thread))
    if backend and not tile:
        print(f"\nOther values of --tile: {', '.join(map(str, FAMILIES[backend].tiles[1:]))}")
    return 0


def _moves(source: str, target: str, every: bool, save: Path | None) -> int:
    """Say whether an accumulator can feed the next MMA directly, or which moves it needs."""
    fragments: list[Any] = [parse(source), parse(target)]
    found = layout.moves(*fragments)
    if save:
        found.draw().save(save)
    print(found.report(len(found.steps)) if every else found)
    return 0


def _add_show(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("name", metavar="LAYOUT", help=SPELLING)
    marks = sub.add_mutually_exclusive_group()
    for flag, kind, metavar, text in (
        ("--trace", lambda text: _two(text, ","), "ROW,COLUMN", "highlight a cell and give its place"),
        ("--where", _condition, "FIELD=N", "highlight cells, as in lane=0,1"),
    ):
        marks.add_argument(flag, type=kind, action="append", default=[], metavar=metavar, help=text)
    sub.add_argument("--view", choices=("matrix", "storage"), default="matrix", help="(default: matrix)")
    for flag in ("--rows", "--columns"):
        sub.add_argument(flag, type=lambda text: _two(text, ":"), metavar="START:STOP", help="to show")
    sub.add_argument("--color", metavar="FIELD", help="what the colours stand for")
    sub.add_argument("--label", metavar="TEMPLATE", help="such as '{lane}:{byte}'")
    add_save(sub)


def _add_epilogue(sub: argparse.ArgumentParser) -> None:
    which = sub.add_mutually_exclusive_group(required=True)
    which.add_argument("--backend", choices=FAMILIES, help="one of our kernels")
    which.add_argument("--instruction", choices=INSTRUCTIONS, help="of a design of yours")
    sub.add_argument("--tile", help="ours: tokens x weight rows; yours: the accumulator's MxN")
    sub.add_argument("--thread", type=int, default=0, help="whose positions to give (default: 0)")
    sub.add_argument("--json", action="store_true", dest="as_json", help="print the answers as JSON")
    add_save(sub)
    design = sub.add_argument_group("a design of yours")
    design.add_argument("--threads", type=int, help="that run the epilogue (default: 128)")
    design.add_argument("--subtile", type=int, help="its columns (default: 8, or 16 for gfx12)")
    design.add_argument("--group", type=int, help="gate rows before as many up rows (default: --subtile)")
    design.add_argument("--weights", choices=("n", "m"), help="the axis of the weight's rows (default: n)")
    design.add_argument("--load", choices=LOADS, help="the shape of tcgen05.ld (default: 32x32b)")
    design.add_argument("--warp-tile", metavar="MxN", help="the piece that a warp takes")


def _add_moves(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("source", metavar="FROM", help="such as mma:d,shape=16x32")
    sub.add_argument("target", metavar="TO", help="such as mma:a,e4m3")
    sub.add_argument("--all", action="store_true", dest="every", help="list every move")
    add_save(sub)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions")

    def action(name: str, function: Any) -> argparse.ArgumentParser:
        sub = actions.add_parser(name, help=function.__doc__, description=function.__doc__)
        sub.set_defaults(action=function)
        return sub

    action("list", _list)
    _add_show(action("show", _show))
    _add_epilogue(action("epilogue", _epilogue))
    _add_moves(action("moves", _moves))


def run(action: Any = _list, **options: Any) -> int:
    return action(**options)

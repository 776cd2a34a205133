"""Compare two register dumps cell by cell, across fragment layouts and precisions."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from nvfp4 import layout
from nvfp4.cli.layout import SPELLING, add_save
from nvfp4.layout._capture import ORDERS
from nvfp4.layout._compare import ROUNDINGS
from nvfp4.layout._names import parse


def _number(text: str) -> int:
    try:
        return int(text, 16 if text.lower().startswith("0x") else 10)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 256 or 0x100") from None


_READING: dict[str, dict[str, Any]] = {
    "layout": {"metavar": "LAYOUT", "help": SPELLING},
    "offset": {"type": _number, "metavar": "BYTES", "help": "of the first slot, in raw bytes (default: 0)"},
    "slot_stride": {"type": _number, "metavar": "BYTES", "help": "from one whole fragment to the next"},
    "registers": {"type": _number, "metavar": "N", "help": "stored for each lane (default: the layout's)"},
    "slots": {"type": _number, "metavar": "N", "help": "fragments to read (default: all)"},
    "order": {"choices": ORDERS, "help": "which varies slowest in a slot (default: lane)"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", type=Path, help="a .npy file, or raw little-endian bytes")
    parser.add_argument("b", metavar="B", type=Path, help="the file to compare with A")
    parser.add_argument("--transpose", action="store_true", help="B holds the transpose of A's matrix")
    parser.add_argument("--rounding", choices=ROUNDINGS, default="nearest", help="of the finer dump")
    parser.add_argument("--ulps", type=int, default=0, help="steps that values may differ by (default: 0)")
    parser.add_argument("--show", type=int, default=8, help="mismatches to list (default: 8)")
    parser.add_argument("--json", action="store_true", dest="as_json", help="print the result as JSON")
    add_save(parser)
    reading = parser.add_argument_group(
        "reading the dumps", "Each flag is for both. Add -a or -b for one, as in --layout-a and --offset-b."
    )
    for name, settings in _READING.items():
        flag = f"--{name.replace('_', '-')}"
        reading.add_argument(flag, **settings)
        for side in "ab":
            reading.add_argument(f"{flag}-{side}", **settings).help = argparse.SUPPRESS


def _capture(path: Path, side: str, flags: dict[str, Any], transposed: bool) -> layout.Capture:
    chosen = {n: flags[n] if flags[f"{n}_{side}"] is None else flags[f"{n}_{side}"] for n in _READING}
    if (name := chosen.pop("layout")) is None:
        raise ValueError(f"{path} has no layout; pass --layout or --layout-{side}, {SPELLING}")
    fragment: Any = parse(name)
    options = {name: value for name, value in chosen.items() if value is not None}
    return layout.Capture(path, fragment.T if transposed else fragment, **options)


def _record(result: layout.Comparison) -> dict[str, Any]:
    first = [
        {"slot": bad.slot, "row": bad.row, "column": bad.column}
        | {
            side: place._asdict()
            | {"value": value if math.isfinite(value) else str(value)}  # JSON has no NaN
            for side, place, value in zip("ab", bad.places, bad.values, strict=True)
        }
        for bad in result.first
    ]
    summary = {name: getattr(result, name) for name in ("ok", "dtype", "checked", "mismatched", "hint")}
    return summary | {"first": first}


def run(
    a: Path,
    b: Path,
    transpose: bool,
    rounding: str,
    ulps: int,
    show: int,
    as_json: bool,
    save: Path | None,
    **flags: Any,
) -> int:
    captures = _capture(a, "a", flags, False), _capture(b, "b", flags, transpose)
    result = layout.compare(*captures, rounding=rounding, ulps=ulps, show=show)
    if save:
        result.draw().save(save)
    print(json.dumps(_record(result), indent=2) if as_json else result)
    return 0 if result.ok else 1

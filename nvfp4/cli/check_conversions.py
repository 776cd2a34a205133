"""Check the card's conversions to E2M1 and E4M3 on every tie, or with no GPU an emulated Blackwell's."""

import json
from typing import Any

import numpy as np

import nvfp4
from nvfp4._backends import select
from nvfp4.cuda_kernels.runtime import toolchain

_SHOWN_DIGITS = 16


def _print_group(group: dict[str, Any]) -> None:
    verdict = "FAILED" if group["mismatches"] else "ok"
    line = f"  {verdict:<7}{group['name']:<12}{group['checked']:>14,} values"
    for side in ("expected", "actual") if group["expected"] else ():
        shown = group[side][:_SHOWN_DIGITS] + "..." * (len(group[side]) > _SHOWN_DIGITS)
        line += f"  {side} {shown:<{_SHOWN_DIGITS + 3}}"
    print(line.rstrip())
    for bad in group["first_mismatches"]:
        print(f"    {bad['input']} ({bad['bits']}) gave {bad['actual']:#04x}, not {bad['expected']:#04x}")


def _print(report: dict[str, Any]) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    print(f"{report['device']} ({report['target']})\n{versions}")
    for conversion in report["conversions"]:
        print(f"\nfloat32 to {conversion['format'].upper()}, by {conversion['by']}")
        for group in conversion["groups"]:
            _print_group(group)
    print(f"\n{report['mismatches']:,} of {report['checked']:,} results differ from the oracle's")


def run(device: int | None, emulate: bool, exhaustive: bool, as_json: bool) -> int:
    from nvfp4._selfcheck.conversions import check_edges, check_patterns, conversions_of

    runner = None if emulate else select.locate("auto", device, None, False)[1]
    if runner is None:
        if exhaustive:
            raise ValueError("--exhaustive needs a GPU, as the emulator would take weeks; leave it out")
        runner = select.locate("sm100", device, None, True)[1]
    assert runner is not None

    conversions, groups = [], []
    for spec in conversions_of(runner):
        own = list(check_edges(runner, spec))
        own += [check_patterns(runner, spec)] if exhaustive else []
        by = "cvt" if spec.hardware_cvt else "ordinary instructions"
        conversions.append({"format": spec.format, "by": by, "groups": [group._asdict() for group in own]})
        groups += own
    versions = {"nvfp4": nvfp4.__version__, "numpy": np.__version__, "driver": runner.driver}
    report = {
        "ok": not any(group.mismatches for group in groups),
        "device": runner.name,
        "target": runner.target,
        "emulated": runner.index is None,
        "versions": versions | toolchain.versions(),
        "checked": sum(group.checked for group in groups),
        "mismatches": sum(group.mismatches for group in groups),
        "conversions": conversions,
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return 0 if report["ok"] else 1

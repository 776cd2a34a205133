"""Check a checkpoint's files, shapes and scales."""

import json
from collections import Counter
from functools import partial
from typing import Any

from nvfp4._checkpoints.audit import Audit
from nvfp4._checkpoints.faults import Fault
from nvfp4._checkpoints.sources import locate


def _record(fault: Fault) -> dict[str, Any]:
    place = {"file": fault.file, "layer": fault.layer, "expert": fault.expert}
    return {"kind": fault.kind, **place, "message": fault.detail}


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def run(path: str, as_json: bool, convention: str | None) -> int:
    from tqdm import tqdm

    audit = Audit(locate(path), convention, partial(tqdm, unit=" layers", leave=False, disable=None))
    formats = dict(sorted(Counter(audit.formats.values()).items()))
    if as_json:
        found = {"errors": [*map(_record, audit.errors)], "notes": [*map(_record, audit.notes)]}
        print(json.dumps({"path": path, "ok": not audit.errors, "layers": formats, **found}, indent=2))
    else:
        for severity, faults in (("error", audit.errors), ("note", audit.notes)):
            for fault in faults:
                print(f"{severity}: {fault}")
        read = ", ".join(f"{count} {format}" for format, count in formats.items()) or "none"
        found_text = f"{_count(len(audit.errors), 'error')}, {_count(len(audit.notes), 'note')}"
        print(f"{'FAILED' if audit.errors else 'OK'}: {found_text}. Layers read: {read}.")
    return 1 if audit.errors else 0

"""Check every tile of a backend against the oracle on this card, and write a report for a bug report."""

from pathlib import Path

from nvfp4._backends import check_process, select, verdicts
from nvfp4.cli import info
from nvfp4.reference.formats import WEIGHT_FORMATS


def run(
    backend: str,
    device: int | None,
    emulate: bool,
    short: bool,
    output: Path | None,
    format: str | None = None,
) -> int:
    if output is not None and (output.exists() or not output.parent.is_dir()):
        raise ValueError(f"--output {output} must be a new file in a folder that exists")
    if emulate and backend == "auto":
        raise ValueError("--emulate needs a backend by name, such as --backend sm100")
    backend, runner = select.locate(backend, device, None, emulate)
    if runner is None:
        raise ValueError("there is no GPU to test; `--backend sm100 --emulate` tests a backend on the CPU")

    lines: list[str] = []

    def report(line: str) -> None:
        lines.append(line)
        print(line, flush=True)

    card = f"{runner.name} ({runner.target}, clusters of up to {runner.max_cluster})"
    for line in (*info.machine(), "", f"selftest of {backend} on the {card}"):
        report(line)
    outcomes: list[check_process.Outcome] = []
    for name in [format] if format else ["nvfp4"] if short else WEIGHT_FORMATS:
        first = len(outcomes)
        for outcome in check_process.run_cases(backend, runner, name, full=not short):
            outcomes.append(outcome)
            report(
                f"FAILED  {outcome.case}: {outcome.failure}" if outcome.failure else f"ok      {outcome.case}"
            )
        if not emulate:
            verdicts.remember(backend, runner, outcomes[first:], name)
    failures = [outcome for outcome in outcomes if outcome.failure]
    report(f"{len(outcomes) - len(failures)} passed, {len(failures)} failed")

    if output is not None:
        output.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return 0 if not failures else 1 if failures[0].conclusive else 2

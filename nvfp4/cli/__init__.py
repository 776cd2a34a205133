"""The `nvfp4` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import nvfp4
from nvfp4._backends import BACKENDS, GPU_BACKENDS
from nvfp4.cli import bench, demo, info, selftest


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nvfp4", description=nvfp4.__doc__)
    parser.add_argument("--version", action="version", version=f"nvfp4 {nvfp4.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    def command(name: str, module: object) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=module.__doc__, description=module.__doc__)

    run_demo, _, run_bench = command("demo", demo), command("info", info), command("bench", bench)
    run_demo.add_argument("--model", help="a local folder or a Hugging Face name (default: random weights)")
    run_demo.add_argument("--layers", type=_positive, default=3, help="how many to run (default: 3)")
    run_demo.add_argument("--tokens", type=_positive, default=32, help="rows of x (default: 32)")
    run_bench.add_argument("--k", type=_positive, help="hidden size (default: 4096)", default=4096)
    run_bench.add_argument("--n", type=_positive, help="intermediate size (default: 14336)", default=14336)
    run_bench.add_argument(
        "--tokens", type=_positive, nargs="+", metavar="M", help="rows of x, one case for each"
    )
    for sub in (run_demo, run_bench):
        sub.add_argument("--backend", choices=["auto", *BACKENDS], default="auto")
    test = command("selftest", selftest)
    test.add_argument("--backend", choices=["auto", *GPU_BACKENDS], default="auto")
    test.add_argument("--device", type=int, help="the GPU's index (default: 0)")
    test.add_argument("--emulate", action="store_true", help="run the backend's kernels on the CPU")
    test.add_argument("--short", action="store_true", help="only the cases that a first use runs")
    test.add_argument("--output", type=Path, metavar="FILE", help="also write the report to this new file")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if a result was wrong, or 2 if the command could not run."""
    options = vars(_parser().parse_args(argv))
    commands = {"demo": demo.run, "info": info.run, "bench": bench.run, "selftest": selftest.run}
    run = commands[options.pop("command")]
    try:
        return run(**options)  # type: ignore[operator]
    except BrokenPipeError:  # as under `| head`
        return 2
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError) as error:
        print(f"nvfp4: {error}", file=sys.stderr)
        return 2

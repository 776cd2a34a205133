"""Parses the arguments of the `nvfp4` command, and runs the subcommand's module."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import nvfp4
from nvfp4._backends.select import BACKENDS, GPU_BACKENDS
from nvfp4._checkpoints.arrangements import ARRANGEMENTS
from nvfp4._checkpoints.convert import CONVENTIONS
from nvfp4.cli import (
    audit,
    bench,
    check_conversions,
    compare,
    convert,
    demo,
    evaluate,
    info,
    layout,
    model_options,
    report,
    selftest,
)
from nvfp4.reference.formats import FORMATS, WEIGHT_FORMATS
from nvfp4.reference.quantization import METHODS

_MODEL = "a folder, a safetensors file or a Hugging Face name"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _add_bench(sub: argparse.ArgumentParser) -> None:
    x_formats = sorted({name for form in FORMATS.values() for name in form.x_formats})
    sub.add_argument("--k", type=_positive, help=f"hidden size (default: {bench.DEFAULT_K})")
    sub.add_argument("--n", type=_positive, help=f"intermediate size (default: {bench.DEFAULT_N})")
    sub.add_argument("--tokens", type=_positive, nargs="+", metavar="M", help="rows of x, one case for each")
    sub.add_argument("--format", choices=WEIGHT_FORMATS, help="the weights' format (default: nvfp4)")
    sub.add_argument(
        "--activation-format", choices=x_formats, help="the format to which x is quantized before the timing"
    )
    sub.add_argument(
        "--dual-gemm", action="store_true", help="run the four shapes of GPU MODE's nvfp4_dual_gemm task"
    )
    sub.add_argument(
        "--tune", action="store_true", help="also time the other tiles on a GPU, and show the best"
    )


def _add_convert(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("source", metavar="SRC", help=_MODEL)
    sub.add_argument("destination", metavar="DST", type=Path, help="a new folder")
    sub.add_argument(
        "--convention",
        choices=CONVENTIONS,
        default="compressed-tensors",
        help="whose names and layout to write (default: %(default)s)",
    )
    for flag, text in (
        ("--include", "quantize only these layers, such as '*.mlp' (default: the language model's)"),
        ("--exclude", "leave these layers as floats"),
    ):
        sub.add_argument(flag, action="append", default=[], metavar="GLOB", help=f"{text}; may be repeated")
    sub.add_argument(
        "--method", choices=METHODS, default="nearest", help="how weights are rounded (default: %(default)s)"
    )
    sub.add_argument(
        "--calibrate", type=Path, metavar="TEXT", help="a text file, for input scales and --method hessian"
    )
    model_options.add_arguments(sub)
    sub.add_argument("--overwrite", action="store_true", help="replace the checkpoint that is at DST")
    sub.add_argument("--quiet", action="store_true", help="show no progress bar")


def _add_eval(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("model", metavar="MODEL", help="a folder or a Hugging Face name, with 4-bit weights")
    sub.add_argument("--reference", required=True, metavar="FLOAT_MODEL", help="the model it was made from")
    sub.add_argument("--text", required=True, type=Path, metavar="FILE", help="the UTF-8 text to score")
    sub.add_argument(
        "--compute", choices=evaluate.COMPUTE, default="w4a16", help="the arithmetic (default: %(default)s)"
    )
    model_options.add_arguments(sub)
    sub.add_argument("--json", action="store_true", dest="as_json", help="print the figures as JSON")


def _add_check_conversions(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--device", type=int, help="the GPU's index (default: 0)")
    sub.add_argument("--emulate", action="store_true", help="use the emulator even if there is a GPU")
    sub.add_argument("--exhaustive", action="store_true", help="also all 2**32 inputs, on a GPU")
    sub.add_argument("--json", action="store_true", dest="as_json", help="print the report as JSON")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nvfp4", description=nvfp4.__doc__)
    parser.add_argument("--version", action="version", version=f"nvfp4 {nvfp4.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    def command(name: str, module: ModuleType) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        sub.set_defaults(run=module.run)
        return sub

    run_demo = command("demo", demo)
    command("info", info)
    run_bench = command("bench", bench)
    run_demo.add_argument("--model", help=f"{_MODEL} (default: random weights)")
    run_demo.add_argument("--layers", type=_positive, default=3, help="how many to run (default: 3)")
    run_demo.add_argument("--tokens", type=_positive, default=32, help="rows of x (default: 32)")
    _add_bench(run_bench)
    for sub in (run_demo, run_bench):
        sub.add_argument("--backend", choices=["auto", *BACKENDS], default="auto")
    test = command("selftest", selftest)
    test.add_argument("--backend", choices=["auto", *GPU_BACKENDS], default="auto")
    test.add_argument("--device", type=int, help="the GPU's index (default: 0)")
    test.add_argument("--emulate", action="store_true", help="run the backend's kernels on the CPU")
    test.add_argument("--short", action="store_true", help="only the cases that a first use runs")
    test.add_argument(
        "--format", choices=WEIGHT_FORMATS, help="the weights' format (default: all, or nvfp4 with --short)"
    )
    test.add_argument("--output", type=Path, metavar="FILE", help="also write the report to this new file")
    command("report", report)
    _add_check_conversions(command("check-conversions", check_conversions))
    _add_convert(command("convert", convert))
    _add_eval(command("eval", evaluate))
    check = command("audit", audit)
    check.add_argument("path", metavar="PATH", help=_MODEL)
    check.add_argument("--json", action="store_true", dest="as_json", help="print the findings as JSON")
    check.add_argument(
        "--convention", choices=ARRANGEMENTS, help="how a file with ModelOpt's names is arranged, if unmarked"
    )
    layout.add_arguments(command("layout", layout))
    compare.add_arguments(command("compare", compare))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command. Returns 1 for a wrong result or checkpoint, 2 if it cannot run, and 130 at Ctrl-C."""
    options = vars(_parser().parse_args(argv))
    run = options.pop("run")
    del options["command"]
    try:
        return run(**options)
    except BrokenPipeError:  # The reader has left, as it does under `| head`.
        return 2
    except KeyboardInterrupt:
        print("nvfp4: interrupted", file=sys.stderr)
        return 130
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError, ImportError) as error:
        print(f"nvfp4: {error}", file=sys.stderr)
        return 2

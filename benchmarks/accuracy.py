"""Converts a model by each method, ours and the peers', and scores each checkpoint with `nvfp4 eval`.

The first text, perplexity.txt, was written by a language model for this benchmark. A checkpoint that is in
FOLDER already is scored as it is, so a long run can be resumed.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path

import nvfp4.cli
from benchmarks.accuracy_peers import METHODS as PEER_METHODS
from benchmarks.harness import table_row
from nvfp4.reference.quantization import METHODS


def command(*arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if status := nvfp4.cli.main([*map(str, arguments)]):
            raise SystemExit(status)
    return output.getvalue()


def convert(method: str, folder: Path, options: argparse.Namespace) -> None:
    arguments = [options.model, folder, "--method", method, "--device", options.device]
    calibrate = ["--calibrate", options.calibrate]
    if method in METHODS:
        command("convert", *arguments, *calibrate * (method == "hessian"))
    else:
        script = [options.peers, "-m", "benchmarks.accuracy_peers", *arguments, *calibrate]
        subprocess.run(script, check=True, stdout=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where the checkpoints are kept")
    parser.add_argument("--calibrate", type=Path, required=True, help="a text unrelated to those scored")
    parser.add_argument(
        "--text", type=Path, action="append", default=[Path(__file__).with_name("perplexity.txt")]
    )
    parser.add_argument("--peers", metavar="PYTHON", help="the interpreter that has the peers' libraries")
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, *PEER_METHODS])
    parser.add_argument("--compute", default="w4a16")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    methods = options.methods or [*METHODS, *(PEER_METHODS if options.peers else ())]
    if not options.peers and PEER_METHODS.keys() & methods:
        parser.error("the peers' methods need --peers")

    table_row("method", "text", "tokens", "KL", "top-1", "perplexity", "float perplexity")
    table_row(*["---"] * 7)
    for method in methods:
        if not (folder := options.folder / method).exists():
            convert(method, folder, options)
        for text in options.text:
            settings = "--compute", options.compute, "--device", options.device, "--json"
            found = json.loads(
                command("eval", folder, "--reference", options.model, "--text", text, *settings)
            )
            figures = "{tokens} {kl:.4f} {top1_agreement:.1%} {perplexity:.2f} {reference_perplexity:.2f}"
            table_row(method, text.name, *figures.format(**found).split())


if __name__ == "__main__":
    main()

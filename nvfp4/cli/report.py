"""Check and time this card, and print one report to paste into an issue."""

from collections.abc import Callable
from functools import partial

from nvfp4._backends import select
from nvfp4.cli import bench, check_conversions, info, selftest


def _section(title: str, command: Callable[[], int]) -> int:
    """Runs one part. An error goes into the report, and the later parts still run."""
    print(f"\n## {title}\n\n```", flush=True)
    try:
        return command()
    except Exception as error:
        print(f"It could not run. {type(error).__name__}: {error}")
        return 2
    finally:
        print("```", flush=True)


def run() -> int:
    if select.locate("auto", None, None, False)[1] is None:
        print(*info.machine(), sep="\n")
        raise ValueError("the report needs a GPU that nvfp4 can use; the lines above say what was found")
    print("# nvfp4 report")
    timed = partial(bench.run, tune=True)
    statuses = {
        # The self-check comes first. Its verdict keeps a kernel that could hang out of this process.
        _section("Self-check", partial(selftest.run, "auto", None, emulate=False, short=False, output=None)),
        _section(
            "Conversions",
            partial(check_conversions.run, None, emulate=False, exhaustive=False, as_json=False),
        ),
        _section("bfloat16 x", timed),
        _section("NVFP4 x", partial(timed, activation_format="nvfp4")),
        _section("nvfp4_dual_gemm", partial(timed, dual_gemm=True)),
    }
    return 1 if 1 in statuses else max(statuses)

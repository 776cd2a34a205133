"""A card that a backend has never run on. An emulated one stands in, with faults planted in the child."""

import json
import sys
import warnings
from types import SimpleNamespace

import pytest

import nvfp4
from nvfp4._backends import check_process, select, verdicts
from nvfp4.cli import main
from nvfp4.cuda_kernels.runtime import cache
from tests.support import needs_toolchain, random_pair, random_x

pytestmark = needs_toolchain

CHILD = """
import json, os, sys, time
from itertools import islice
from nvfp4._selfcheck import cases as listing, child, shapes
from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu

fault, cases, ptx = sys.argv[1], child.cases, EmulatedGpu.ptx

def planted(device, spec):
    if "16x64x256" in spec.name:
        if fault == "hang":
            time.sleep(600)
        if fault == "crash":
            print("a dying word", file=sys.stderr, flush=True)
            os.abort()
        if fault == "killed":
            os.kill(os.getpid(), 9)
        if fault == "memory":
            raise MemoryError("the GPU is out of memory")
        if fault == "bits":
            return ptx(device, spec).replace("{0, 1}", "{0, 0}")
    return ptx(device, spec)

EmulatedGpu.ptx, child.cases = planted, lambda *args: islice(cases(*args), 3 if "nvfp4" in args else 2)
listing.shapes = lambda *args: shapes.shapes(*args)[:1]  # One call of each kernel is enough here.
print("noise from some library", end="")
child.main(**json.loads(sys.argv[2]))
"""


@pytest.fixture
def card(monkeypatch, tmp_path):
    """An RTX 5090 as far as `pack` can tell. Its verdicts are kept apart, and its children are counted."""
    from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu

    card = SimpleNamespace(device=EmulatedGpu("sm_120a"), children=0, folder=tmp_path)
    start = check_process._child

    def counted(*args):
        card.children += 1
        return start(*args)

    def plant(fault):
        monkeypatch.setattr(check_process, "COMMAND", (sys.executable, "-c", CHILD, fault))

    card.plant, card.new_process = plant, lambda: monkeypatch.setattr(verdicts, "_known", {})
    card.new_process()
    monkeypatch.setattr(check_process, "_child", counted)
    monkeypatch.setattr(select, "_gpu", lambda index: card.device)
    kept_apart = SimpleNamespace(
        directory=lambda: tmp_path, write=lambda name, text, _: (tmp_path / name).write_bytes(text)
    )
    monkeypatch.setattr(verdicts, "cache", kept_apart)
    return card


@pytest.mark.filterwarnings("error")
@pytest.mark.lengthy
def test_a_pass_is_remembered(rng, card, capsys):
    pair = random_pair(rng, 8, 64)
    card.plant("none")
    assert nvfp4.pack(*pair).backend == "sm120"
    shown = capsys.readouterr()
    assert not shown.out and all(f" {done}/3 " in shown.err for done in range(4))
    card.new_process()
    assert nvfp4.pack(*pair, backend="sm120").backend == "sm120"
    assert select.trusts_conversions(card.device)
    assert card.children == 1 and not capsys.readouterr().err

    card.new_process()
    card.device.driver = "a newer one"
    card.plant("crash")
    with pytest.raises(RuntimeError, match="failed its self-check"):
        nvfp4.pack(*pair, backend="sm120")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("bits", "differ from the oracle"), ("crash", "status -6: a dying word")],
)
@pytest.mark.lengthy
def test_after_a_failure_auto_falls_back_and_a_name_raises(rng, card, fault, reason):
    pair = random_pair(rng, 8, 64)
    card.plant(fault)
    with pytest.warns(UserWarning, match=f"sm120 tile 16x64x256.*{reason}.*'sm80' backend will run"):
        w = nvfp4.pack(*pair)
    assert w.backend == "sm80" and nvfp4.verify(random_x(rng, 3, 64, "nvfp4"), w)

    card.new_process()
    children = card.children
    with pytest.raises(RuntimeError, match=f"{reason}.*nvfp4 selftest"):
        nvfp4.pack(*pair, backend="sm120")
    with pytest.warns(UserWarning, match="Ordinary instructions"):
        assert not select.trusts_conversions(card.device)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert nvfp4.pack(*pair, backend="sm80").backend == "sm80"
    assert card.children == children


@pytest.mark.parametrize(("fault", "reason"), [("hang", "no answer in 15 s"), ("killed", "status -9")])
@pytest.mark.lengthy
def test_a_case_that_was_stopped_fails_only_this_process(rng, card, monkeypatch, fault, reason):
    from nvfp4._selfcheck.cases import cases

    _, first_case = next(cases("sm120", card.device, "nvfp4", False))
    assert first_case() is None  # This compiles it, so that only the hang is slow.
    monkeypatch.setattr(check_process, "CASE_SECONDS", 15)
    card.plant(fault)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"sm120 tile 16x64x256.*{reason}"):
            nvfp4.pack(*random_pair(rng, 8, 64), backend="sm120")
    assert card.children == 1 and not list(card.folder.iterdir())


@pytest.mark.parametrize("command", [None, ("/no/such/python",), (sys.executable, "-c", "import nothing")])
def test_a_check_that_could_not_run_is_not_remembered(rng, card, monkeypatch, command):
    card.plant("memory") if command is None else monkeypatch.setattr(check_process, "COMMAND", command)
    with pytest.warns(UserWarning, match="out of memory|no child process|No module named"):
        assert nvfp4.pack(*random_pair(rng, 8, 64)).backend == "sm80"
    assert not list(card.folder.iterdir())


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"pas', b"\xff\xfe", b"{}"])
def test_a_damaged_verdict_is_no_pass(card, monkeypatch, damage):
    (card.folder / verdicts._file_name("sm120", card.device)).write_bytes(damage)
    monkeypatch.setattr(verdicts, "run_cases", lambda *_, **__: [check_process.Outcome("a case", "wrong")])
    assert verdicts.first_failure("sm120", card.device) == "a case: wrong"


@pytest.mark.lengthy
def test_selftest_reports_every_case_and_renews_the_verdict(rng, card, tmp_path, capsys):
    report = tmp_path / "report.txt"
    card.plant("crash")
    assert main(["selftest", "--format", "nvfp4", "--output", str(report)]) == 1
    text = report.read_text()
    assert text == capsys.readouterr().out
    assert [line.split()[0] for line in text.splitlines()[-4:]] == ["ok", "FAILED", "ok", "2"]
    assert f"nvfp4 {nvfp4.__version__}" in text and "ptxas" in text and "RTX 5090" in text
    assert str(cache.directory()) not in text
    (verdict,) = card.folder.glob("*.json")
    assert not json.loads(verdict.read_text())["passed"]

    assert main(["selftest", "--output", str(report)]) == 2
    assert "must be a new file" in capsys.readouterr().err and report.read_text() == text
    card.plant("none")
    assert main(["selftest", "--short"]) == 0
    card.new_process()
    assert nvfp4.pack(*random_pair(rng, 8, 64), backend="sm120").backend == "sm120"


@pytest.mark.lengthy
def test_each_weight_format_has_its_own_verdict(rng, card):
    weight = rng.standard_normal((8, 64))
    card.plant("crash")
    with pytest.warns(UserWarning, match="mxfp4 weights, sm120 tile 16x64x256"):
        assert nvfp4.pack(nvfp4.quantize(weight, "mxfp4")).backend == "sm80"
    assert nvfp4.pack(nvfp4.quantize(weight, "nf4")).backend == "sm120"  # it runs only the portable kernel
    card.plant("none")
    assert nvfp4.pack(nvfp4.quantize(weight)).backend == "sm120"


def test_another_card_s_backend_is_refused(rng, card):
    with pytest.raises(ValueError, match="is sm_120a, whose backend is 'sm120'"):
        nvfp4.pack(*random_pair(rng, 8, 64), backend="sm100")
    assert card.children == 0


def test_selftest_with_no_gpu_says_what_to_do(monkeypatch, capsys):
    monkeypatch.setattr(select, "_gpu_present", lambda: False)
    assert main(["selftest"]) == main(["selftest", "--emulate"]) == 2
    assert capsys.readouterr().err.count("--backend sm100") == 2


@pytest.mark.slow
@pytest.mark.starts_first
@pytest.mark.parametrize("backend", ["sm100", "sm120"])
def test_the_full_selftest_passes_in_the_emulator(backend, capsys):
    """These are the backends whose first run on a card depends on it."""
    assert main(["selftest", "--backend", backend, "--emulate"]) == 0
    assert capsys.readouterr().out.count("\nok ") >= 19


@pytest.mark.slow
def test_the_full_selftest_passes_on_this_gpu(gpu_backend, capsys):
    assert main(["selftest", "--backend", gpu_backend]) == 0
    assert capsys.readouterr().out.count("\nok ") >= 19


@pytest.mark.starts_first
def test_the_short_selftest_passes_on_this_gpu(gpu_backend, capsys):
    assert main(["selftest", "--backend", gpu_backend, "--short"]) == 0
    assert capsys.readouterr().out.count("\nok ") >= 7

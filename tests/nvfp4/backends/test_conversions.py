import json
import re

import pytest

from nvfp4._backends import select
from nvfp4.cli import main
from tests.support import needs_toolchain

pytestmark = needs_toolchain


def report_of(capsys, *options):
    status = main(["check-conversions", "--json", *options])
    report = json.loads(capsys.readouterr().out)
    assert status == (not report["ok"])
    groups = {(c["format"], c["by"], g["name"]): g for c in report["conversions"] for g in c["groups"]}
    return report, groups


@pytest.fixture
def plant(monkeypatch):
    from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu

    def replace(old, new):
        ptx = EmulatedGpu.ptx
        monkeypatch.setattr(EmulatedGpu, "ptx", lambda device, spec: re.sub(old, new, ptx(device, spec)))

    return replace


def test_with_no_gpu_an_emulated_blackwell_gives_the_isa_s_bytes(monkeypatch, capsys):
    monkeypatch.setattr(select, "_gpu_present", lambda: False)
    report, groups = report_of(capsys)
    assert (
        report["ok"] and report["emulated"] and "B200" in report["device"] and "ptxas" in report["versions"]
    )
    for by in ("cvt", "ordinary instructions"):
        assert groups["e2m1", by, "order"]["actual"] == "1032547698badcfe"
        assert groups["e2m1", by, "ties"]["actual"] == "20426486aaccee"
        assert groups["e4m3", by, "zeros"]["actual"] == "000000808080"
        assert groups["e4m3", by, "saturation"]["actual"] == "7e" * 6 + "fe" * 6
        assert groups["e4m3", by, "ties"]["checked"] == 2 * 126
    assert groups["e2m1", "cvt", "NaN"]["actual"] == "77"
    assert main(["check-conversions", "--exhaustive"]) == 2
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_this_card_passes(capsys):
    report, _ = report_of(capsys)
    assert report["ok"] and not report["emulated"] and report["checked"] > 1000


def test_a_wrong_order_is_reported_with_its_bytes(plant, capsys):
    plant(r"\{b0, b1, b2, b3\}", "{b1, b0, b2, b3}")
    report, groups = report_of(capsys, "--emulate")
    bad = groups["e2m1", "cvt", "order"]
    assert not report["ok"] and bad["mismatches"] == 8 and bad["actual"].startswith("3210")
    assert bad["first_mismatches"][1] == {"input": "0.5", "bits": "0x3f000000", "expected": 1, "actual": 3}
    assert main(["check-conversions", "--emulate"]) == 1
    assert "0.5 (0x3f000000) gave 0x03, not 0x01" in capsys.readouterr().out


def test_a_sweep_finds_one_tie_that_rounds_the_wrong_way(plant, monkeypatch):
    from nvfp4._selfcheck import conversions
    from nvfp4.cuda_kernels.host.specs import Convert
    from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu

    monkeypatch.setattr(conversions, "_BATCH", 128)
    monkeypatch.setattr(conversions, "_PIECE", 32)
    sweep = EmulatedGpu("sm_100a"), Convert("e2m1", False), range(0x40A0_0000 - 200, 0x40A0_0000 + 100)
    assert conversions.check_patterns(*sweep)[1:3] == (300, 0)
    plant(f"0f40199999|{0x40199999}", "0f4019999A")  # a slope, one step too steep
    group = conversions.check_patterns(*sweep)
    assert group.first_mismatches == [{"input": "5.0", "bits": "0x40a00000", "expected": 6, "actual": 7}]

import json
import re
import shlex

import numpy as np
import pytest

from nvfp4 import layout
from nvfp4.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        assert main(shlex.split(command)) == status
        out, err = capsys.readouterr()
        return err if status == 2 else out

    return run


def test_the_list_names_every_layout_in_a_spelling_that_works(run):
    usages = re.findall(r"^\w+:\S+$", run("layout list"), re.MULTILINE)
    others = {"compare", "epilogue", "epilogue_design", "fragment", "moves"}
    assert {usage.split(":")[0] for usage in usages} == set(filter(str.islower, layout.__all__)) - others
    for usage in usages:
        default = getattr(layout, usage.split(":")[0])()
        assert run("layout show " + re.sub(r"\w+=\.\.\.", "", usage)) == f"{default.draw()}\n"
    assert run("layout") == run("layout list")


def test_show_traces_and_highlights(run):
    out = run("layout show mma.T:a,dtype=e2m1 --trace 53,11 --rows 48:56")
    assert "*T14:r3" in out and out.endswith("k 53, m 11 -> lane 14, register 3, byte 2, nibble 1\n")
    assert run("layout show mma --where lane=5,6 --where register=0 --where lane=9").count("*") == 3


def test_epilogues(run):
    design = "layout epilogue --instruction tcgen05 --tile 128x128 --threads 128 --subtile 8 --thread 3"
    answers = json.loads(run(f"{design} --json"))
    assert (answers["values_per_subtile"], answers["subtiles_per_microblock"]) == (8, 2)
    assert (answers["whole_microblock"], answers["sharing"], answers["positions"][1]) == (True, [3], [3, 1])
    assert "Thread 3 owns 64: token 3 x outputs 0-63." in run(design)
    assert "128x256x256" in run("layout epilogue --backend sm100")
    ours = json.loads(run("layout epilogue --backend sm120 --tile 64x128 --thread 33 --json"))
    assert ours["sharing"] == list(range(33, 64, 4))


def test_moves(run):
    assert "Direct" in run("layout moves mma:d,shape=16x16 mma:a")
    # Of 128, only (g, 0) and (g + 8, 7) are already in their register.
    assert run("layout moves mma:d mma:a,f32 --all").count("\n  (") == 112


def test_compare(run, rng):
    values = rng.standard_normal((32, 8), np.float32)
    np.save("a.npy", values)
    halves = values.astype(np.float16)
    command = "compare a.npy b.bin --layout wmma_gfx12 --layout-b wmma_gfx12:f16 --offset-b 0x10"
    np.concatenate([np.ones(8, np.float16), halves.ravel()]).tofile("b.bin")
    assert run(command) == "OK: 256 checked, 0 mismatched, as float16\n"
    assert "match if one is transposed" in run(f"{command} --transpose", 1)

    halves[17, 5] = np.nan
    np.concatenate([np.ones(8, np.float16), halves.ravel()]).tofile("b.bin")
    report = json.loads(run(f"{command} --json", 1), parse_constant=pytest.fail)
    assert (report["ok"], report["checked"], report["mismatched"]) == (False, 256, 1)
    a = {"lane": 17, "register": 5, "byte": 0, "value": float(values[17, 5])}
    b = {"lane": 17, "register": 2, "byte": 2, "value": "nan"}
    assert report["first"] == [{"slot": 0, "row": 13, "column": 1, "a": a, "b": b}]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("layout show mmma", "layout='mmma' is unknown; choose from 'nibbles'"),
        ("layout show mma:colour=3", "write mma:operand=d,dtype=...,shape=..."),
        ("layout show mma:d,shape=16", "shape=16 is not two sizes"),
        ("layout show mma --trace 16,0", "m=16 is out of range"),
        ("layout epilogue --backend sm90 --threads 128", "--threads describes a design"),
        ("layout epilogue --instruction wgmma", "pass --tile MxN"),
        ("layout moves nibbles mma", "not a matrix in registers"),
        ("compare a.bin b.bin --layout-b mma", "a.bin has no layout; pass --layout or --layout-a"),
        ("compare a.bin b.bin --layout mma", "No such file"),
    ],
)
def test_bad_input(run, command, message):
    assert message in run(command, 2)

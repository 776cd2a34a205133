"""The emulator's index maps against CUTLASS's tables, and its targets against what ptxas accepted."""

import json

import numpy as np
import pytest

from nvfp4.reference.emulator import EmulationError, fragments
from nvfp4.reference.emulator.descriptors import InstructionDescriptor, operand_addresses
from nvfp4.reference.emulator.kernel import Kernel
from tests.reference.emulator.snippets import module
from tests.reference.emulator.test_tcgen05 import AFTER, BEFORE, WAIT_FULL, Case


@pytest.fixture
def warp_tables(golden):
    return np.load(golden / "layouts/warp_mma.npz")


@pytest.fixture
def tensor_tables(golden):
    return dict(np.load(golden / "layouts/tmem.npz"))


@pytest.fixture
def descriptors(golden):
    return json.loads((golden / "layouts/descriptors.json").read_text())


def test_operand_fragments(warp_tables):
    for side, coordinates in (("A", fragments.a_coordinates()), ("B", fragments.b_coordinates())):
        by_byte = np.stack(coordinates, -1).reshape(32, -1, 2)
        by_nibble = (by_byte[:, :, None] * [1, 2] + [[0, 0], [0, 1]]).reshape(32, -1, 2)
        assert np.array_equal(by_byte, warp_tables[f"k32_{side}"])
        assert np.array_equal(by_nibble, warp_tables[f"k64_{side}"])
        assert np.array_equal(by_nibble, warp_tables[f"s4k64_{side}"])
    for name in ("k32_C", "k64_C", "s4k64_C"):
        assert np.array_equal(np.stack(fragments.d_coordinates(8), -1), warp_tables[name])


@pytest.mark.parametrize(("name", "count"), [("k64_4X", 4), ("k64_2X", 2), ("k32_1X", 1)])
def test_scale_fragments(warp_tables, name, count):
    for side, lanes_of, selectors in (("A", fragments.a_scale_lanes, 2), ("B", fragments.b_scale_lanes, 4)):
        for lanes in map(lanes_of, range(selectors)):
            expected = np.stack(np.indices((len(lanes), count)), -1)
            assert np.array_equal(warp_tables[f"{name}_SF{side}"][lanes], expected)


def test_ldmatrix(warp_tables):
    assert np.array_equal(
        np.stack(fragments.matrix_coordinates(4, False), -1)[:, :, 0], warp_tables["ldmatrix_x4"]
    )


def test_padded_ldmatrix_fills_the_same_bytes_of_k_from_half_as_many(warp_tables):
    rows, first = (axis[:, :, 0] for axis in fragments.padded_matrix_coordinates(4))
    assert np.array_equal(np.stack([rows, 2 * first], -1), warp_tables["ldmatrix_x4"])


def test_shared_tiles(golden, descriptors):
    tiles = np.load(golden / "layouts/smem_tiles.npz")
    assert set(descriptors["smem"]) == set(tiles)
    for name, table in tiles.items():
        entry, rows = descriptors["smem"][name], len(table)
        steps = [operand_addresses(int(step, 16), rows, tcgen05=True) for step in entry["tcgen05"]]
        assert np.array_equal(np.hstack(steps), table)
        assert np.array_equal(operand_addresses(int(entry["wgmma_first"], 16), rows), table[:, :32])


def test_tensor_memory_loads(tensor_tables):
    names = [name for name in tensor_tables if name.startswith("ld_")]
    assert names
    for name in names:
        _, shape, repeats = name.split("_")
        cells = fragments.tensor_memory_coordinates(shape, int(repeats[1:]))
        assert np.array_equal(np.stack(cells, -1), tensor_tables[name]), name


def test_the_accumulator_has_a_lane_for_each_row_and_a_column_for_each_column(tensor_tables):
    """`test_tcgen05.py` reads its products back on this rule."""
    tables = [table for name, table in tensor_tables.items() if name.endswith("_D")]
    assert tables
    for table in tables:
        assert np.array_equal(table, np.stack(np.indices(table.shape[:2]), -1))


def test_the_mma_reads_scales_where_cutlass_puts_them(tensor_tables, descriptors):
    for name, entry in descriptors["scale_copy"].items():
        table = tensor_tables[f"{name}_tmem"]  # row, block, copy
        lanes, columns = (axis.T for axis in fragments.scale_cells(len(table)))
        per_step = table.shape[1] // len(entry["mma_steps"])
        for block in range(table.shape[1]):
            column, byte = entry["mma_steps"][block // per_step].values()
            expected = np.stack(np.broadcast_arrays(lanes, column + columns, byte + block % per_step), -1)
            assert np.array_equal(table[:, block], expected), name


def test_cutlass_s_copies_carry_each_scale_to_its_place(tensor_tables, descriptors):
    for name, entry in descriptors["scale_copy"].items():
        copies = [list(copy.values()) for copy in entry["copies"]]
        source, offsets = tensor_tables[f"{name}_smem"], np.arange(4096)
        lanes, columns, byte = np.moveaxis(tensor_tables[f"{name}_tmem"], -1, 0)
        low, high = (copied(copies, image.astype(np.uint8)).astype(int) for image in (offsets, offsets >> 8))
        assert ((high << 8 | low)[lanes, columns, byte] == source[..., None]).all(), name


def copied(copies, image):
    """[lane, column, byte] after these copies from `image`, with zeros elsewhere."""
    case = Case(n=32)
    case.words[: len(image)] = image
    zeros = "tcgen05.st.sync.aligned.32x32b.x32.b32 [r1], {" + ", ".join("0" * 32) + "};"
    zeros = f"and.b32 r1, tid, 96; shl.b32 r1, r1, 16; {zeros}"
    body = case.body
    for step in case.steps:
        body = body.replace(step, "")
    steps = "".join(
        f"tcgen05.cp.cta_group::1.32x128b.warpx4 [r0+{column}], {descriptor};"
        for descriptor, column in copies
    )
    fill = f"{zeros} tcgen05.wait::st.sync.aligned; {BEFORE} bar.sync 0; {AFTER}"
    body = body.replace(case.commit, steps + case.commit).replace(WAIT_FULL, WAIT_FULL + fill)
    return case.product(body).view(np.uint8).reshape(128, 32, 4)


def test_instruction_descriptors(descriptors):
    entries = descriptors["instruction"]
    assert {entry["kind"] for entry in entries} == {"mxf4nvf4", "mxf8f6f4", "f8f6f4", "f16"}
    for entry in entries:
        kind, block = entry["kind"], {"ue4m3": 16, "ue8m0": 32, None: 0}[entry["scale"]]
        shape = entry["M"], entry["N"], {"mxf4nvf4": 64, "f16": 16}.get(kind, 32), (entry["a"], entry["b"])
        expected = *shape, entry["scale"], entry["sfa_id"], entry["sfb_id"], False, (False, False)
        cta_group = max(entry["M"] // 128, 1)
        assert InstructionDescriptor.decode(int(entry["value"], 16), kind, block, cta_group) == expected


def test_targets_are_those_that_ptxas_accepted(golden):
    record, modelled = json.loads((golden / "layouts/ptxas_acceptance.json").read_text()), 0
    for case in record["cases"]:
        accepted = []
        try:
            for target in record["about"]["targets"]:
                try:
                    Kernel(module(case["ptx"], target))
                    accepted.append(target)
                except EmulationError as error:
                    if "does not have" not in str(error):
                        raise
        except EmulationError:
            continue  # not modelled
        if case["accepted"]:  # the others have illegal operands, which are found as they run
            assert accepted == case["accepted"], case["ptx"]
            modelled += 1
    assert modelled >= 40

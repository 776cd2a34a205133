"""Each layout against the PTX ISA's formulas, the emulator, the quantizer and CUTLASS's tables."""

import numpy as np
import pytest

import nvfp4
from nvfp4 import layout
from nvfp4.reference.emulator import fragments
from nvfp4.reference.formats import pack_nibbles

equal = np.testing.assert_array_equal
LANE = np.arange(32)[:, None]
G, T = LANE >> 2, LANE & 3
BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "e4m3": 8, "e2m1": 4}

EVERY = [
    layout.nibbles(3, 6, "high"),
    layout.microblocks(2, 64, "mxfp4"),
    layout.scale_swizzle("128x4", 130, 5),
    layout.scale_swizzle("8x4", 9, 6),
    layout.gate_up(12, 4, "up"),
    layout.shared_memory("64B", 16, 128),
    layout.shared_memory("linear", 3, 20, pad=4),
    layout.mma("a", "e2m1", (32, 128)),
    layout.mma("b", "e4m3").T,
    layout.wgmma("d", "bfloat16", (128, 24)),
    layout.wmma_gfx12("float16"),
    layout.ldmatrix(2, trans=True),
    layout.mma_scales("b", 2, 3, 2),
    layout.tmem_accumulator(16),
    layout.tmem_scales(192, 6),
    layout.tmem_load("16x64b", 4),
]


def held(fragment):
    """[thread, value, (row, column)], through the public inverse."""
    bits = BITS[fragment.dtype]
    register, bit = np.divmod(np.arange(fragment.registers * 32 // bits) * bits, 32)
    place = {fragment.fields[0]: np.arange(fragment.threads)[:, None], "register": register, "byte": bit // 8}
    return np.stack(fragment.element(**place, **({"nibble": bit // 4 % 2} if bits == 4 else {})), -1)


def table(row, column):
    return np.stack(np.broadcast_arrays(row, column), -1)


@pytest.mark.parametrize("each", EVERY, ids=lambda each: each.name)
def test_element_inverts_locate(each):
    for copy in range(each.copies):
        equal(each.element(**each.locate(copy=copy)._asdict()), np.indices(each.shape))
    assert each.T.locate(1, 0) == each.locate(0, 1)
    assert (each.T.shape, each.T.T.name) == (each.shape[::-1], each.name)


@pytest.mark.parametrize("first", ["low", "high"])
def test_nibbles_find_the_packed_codes(rng, first):
    codes = rng.integers(0, 16, (5, 32), np.uint8)
    packed = pack_nibbles(codes).ravel() if first == "low" else (codes[:, ::2] << 4 | codes[:, 1::2]).ravel()
    byte, nibble = layout.nibbles(5, 32, first).locate()
    equal(packed[byte] >> 4 * nibble & 15, codes)


@pytest.mark.parametrize(("format", "size"), [("nvfp4", 16), ("mxfp4", 32)])
def test_a_value_moves_the_scale_and_the_code_of_its_place(format, size):
    x = np.zeros((3, 96), np.float32)
    options = {"global_scale": 1.0} if format == "nvfp4" else {}
    before = nvfp4.quantize(x, format, **options)
    x[2, 37] = 48
    after, place = nvfp4.quantize(x, format, **options), layout.microblocks(3, 96, format).locate(2, 37)
    assert np.flatnonzero(before.scales != after.scales).tolist() == [place.scale]
    assert np.flatnonzero(after.codes).tolist() == [place.byte]
    assert after.codes.flat[place.byte] == 7 << 4 * place.nibble
    assert (place.block, place.position) == divmod(37, size)


@pytest.mark.parametrize("shape", [(128, 4), (1, 1), (300, 10)])
def test_128x4_is_swizzle_scales(rng, shape):
    scales = rng.integers(1, 256, shape, np.uint8)
    equal(nvfp4.swizzle_scales(scales)[layout.scale_swizzle("128x4", *shape).locate().byte], scales)


def test_8x4_is_row_major_tiles_of_row_major_scales():
    tiled = np.arange(3 * 2 * 32).reshape(3, 2, 8, 4).swapaxes(1, 2).reshape(24, 8)
    place = layout.scale_swizzle("8x4", 19, 7).locate()
    equal(place.byte, tiled[:19, :7])
    equal(place.tile, tiled[:19, :7] // 32)


def test_gate_up_orders():
    assert layout.gate_up(4).locate().row.tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert layout.gate_up(4, 4).locate().row.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert layout.gate_up(4, 2, "up").locate().row.tolist() == [[2, 3, 6, 7], [0, 1, 4, 5]]


@pytest.mark.parametrize(
    ("swizzle", "width", "pattern"),
    [("128B", 128, range(8)), ("64B", 64, [0, 0, 1, 1, 2, 2, 3, 3]), ("32B", 32, [0] * 4 + [1] * 4)],
)
def test_a_swizzle_permutes_the_chunks_of_each_row(swizzle, width, pattern):
    row, byte = np.indices((16, 256))
    chunk = byte % width // 16 ^ np.array(pattern)[row % 8]
    address = byte // width * 16 * width + row * width + 16 * chunk + byte % 16
    place = layout.shared_memory(swizzle, 16, 256).locate()
    equal(place, (address, address // 4 % 32, address // 16))


def test_unswizzled_tiles():
    assert layout.shared_memory("none", 16, 32).locate(9, 18).address == 256 + 9 * 16 + 2
    assert layout.shared_memory("linear", 16, 32, pad=4).locate(9, 18).address == 9 * 36 + 18


@pytest.mark.parametrize(
    ("tile", "rows", "column", "width", "ways"),
    [
        (("linear", 32, 128), range(8), 0, 16, 8),
        (("linear", 32, 64), range(8), 0, 16, 4),
        (("linear", 32, 128, 16), range(32), 0, 16, 1),
        (("linear", 32, 128), range(32), 0, 4, 32),
        (("linear", 32, 128), range(32), 0, 8, 16),
        (("linear", 32, 128, 4), range(32), 0, 4, 1),
        (("linear", 32, 128), [3] * 32, range(32), 1, 1),  # lanes share words
        (("linear", 32, 128), [0] * 8 + [1, 2] * 4, 0, 16, 2),  # only the second quarter conflicts
        *((((mode, 32, 128), range(32), 16, 16, 1)) for mode in ("128B", "64B", "32B", "none")),
        (("128B", 32, 128), range(32), 0, 4, 4),
    ],
)
def test_bank_conflicts(tile, rows, column, width, ways):
    assert layout.shared_memory(*tile).conflicts(rows, column, width) == ways


@pytest.mark.parametrize("dtype", ["e2m1", "e4m3", "bfloat16", "float32"])
def test_operands_follow_the_isa_and_the_emulator(dtype):
    each = 32 // BITS[dtype]
    r, e = np.divmod(np.arange(4 * each), each)
    a = table(G + 8 * (r & 1), each * T + e + 4 * each * (r >> 1))
    equal(held(layout.mma("a", dtype)), a)
    equal(held(layout.mma("b", dtype)), table(G, each * T + e + 4 * each * r)[:, : 2 * each])
    if dtype == "e4m3":
        equal(a, table(*fragments.a_coordinates()).reshape(32, -1, 2))
        equal(held(layout.mma("b", dtype)), table(*fragments.b_coordinates()).reshape(32, -1, 2))
    if dtype != "e2m1":
        equal(held(layout.wgmma("a", dtype)), np.concatenate([a + np.array([16 * w, 0]) for w in range(4)]))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_accumulators_follow_the_emulator(dtype):
    equal(held(layout.mma("c", dtype)), table(*fragments.d_coordinates(8)))
    d = table(*fragments.d_coordinates(40))
    equal(held(layout.mma("d", dtype, (32, 40))), np.concatenate([d, d + np.array([16, 0])], 1))
    warps = np.concatenate([d + np.array([16 * w, 0]) for w in range(4)])
    equal(held(layout.wgmma("d", dtype, "128x40")), np.concatenate([warps, warps + np.array([64, 0])], 1))


def test_gfx12_register_i_of_lane_l():
    expected = table(np.arange(8) + 8 * (LANE >> 4), LANE & 15)
    equal(held(layout.wmma_gfx12()), expected)
    equal(held(layout.wmma_gfx12("f16")), expected)
    equal(held(layout.wmma_gfx12(shape=(32, 32)))[:, 8:16], expected + np.array([0, 16]))
    equal(held(layout.fragment(lambda lane, i: (i + 8 * (lane >> 4), lane & 15), 8)), expected)


@pytest.mark.parametrize("trans", [False, True])
@pytest.mark.parametrize("matrices", [1, 2, 4])
def test_ldmatrix_follows_the_emulator(matrices, trans):
    row, byte = (part[..., ::2].reshape(32, -1) for part in fragments.matrix_coordinates(matrices, trans))
    equal(held(layout.ldmatrix(matrices, trans)), table(row, byte // 2))


def test_scale_selectors_follow_the_emulator():
    for operand, lanes_of, count in (("a", fragments.a_scale_lanes, 2), ("b", fragments.b_scale_lanes, 4)):
        for thread_id in range(count):
            place = layout.mma_scales(operand, 2, thread_id, 2).locate()
            equal(place.lane.T, [lanes_of(thread_id)] * 2)
            assert (place.byte == [2, 3]).all()


@pytest.mark.parametrize("shape", ["32x32b", "16x64b", "16x128b", "16x256b"])
def test_tensor_memory_loads_follow_the_emulator(shape):
    equal(held(layout.tmem_load(shape, 4)), table(*fragments.tensor_memory_coordinates(shape, 4)))


def test_tensor_memory_follows_the_emulator():
    lanes, columns = fragments.scale_cells(256)
    for copy in range(4):
        place = layout.tmem_scales(256, 8).locate(np.arange(256), 6, copy=copy)
        equal(place[:3], (lanes[copy], columns[copy] + 8, np.full(256, 2)))
    assert layout.tmem_accumulator(64).locate(70, 9) == (70, 9, 0x0046_0009, 2)


def test_cutlass_warp_tables(golden):
    tables = np.load(golden / "layouts/warp_mma.npz")
    for k, dtype in (("k64", "e2m1"), ("k32", "e4m3")):
        for operand in "ABC":
            equal(held(layout.mma(operand, None if operand == "C" else dtype)), tables[f"{k}_{operand}"])
    equal(held(layout.ldmatrix(4, dtype="e4m3"))[:, ::4], tables["ldmatrix_x4"])
    for prefix, blocks in (("k64_4X", 4), ("k64_2X", 2), ("k32_1X", 1)):
        for operand in "AB":
            scales = layout.mma_scales(operand, blocks, thread_id=1)
            place = scales.locate()
            equal(tables[f"{prefix}_SF{operand}"][place.lane, place.byte], table(*np.indices(scales.shape)))


def test_cutlass_memory_tables(golden):
    for key, offsets in np.load(golden / "layouts/global_scales.npz").items():
        if not key.endswith("bytes"):
            equal(layout.scale_swizzle("128x4", *offsets.shape).locate().byte, offsets)
    for key, offsets in np.load(golden / "layouts/smem_tiles.npz").items():
        mode = "none" if key.startswith("none") else key[2:].split("_")[0] + "B"
        equal(layout.shared_memory(mode, *offsets.shape).locate().address, offsets)


def test_cutlass_tensor_memory_tables(golden):
    checked = 0
    for key, expected in np.load(golden / "layouts/tmem.npz").items():
        if key.startswith("ld_"):
            actual = held(layout.tmem_load(key.split("_")[1], int(key.split("_x")[1])))
        elif key.endswith("_D"):
            actual = np.stack(layout.tmem_accumulator(expected.shape[1]).locate()[:2], -1)
        elif key.endswith("_tmem"):
            scales = layout.tmem_scales(*expected.shape[:2])
            actual = np.stack([np.stack(scales.locate(copy=i)[:3], -1) for i in range(4)], 2)
        else:
            continue
        equal(actual, expected, err_msg=key)
        checked += 1
    assert checked == 23


def test_tracing_and_selecting():
    a = layout.mma("a", "e2m1")
    assert a.trace(11, 53) == "m 11, k 53 -> lane 14, register 3, byte 2, nibble 1"
    assert a.element(lane=14, register=3, byte=2, nibble=1) == (11, 53)
    assert np.argwhere(layout.mma().where(lane=5)).tolist() == [[1, 2], [1, 3], [9, 2], [9, 3]]
    assert np.argwhere(layout.mma().where(lane=[5, 6], m=9, register=3)).tolist() == [[9, 3], [9, 5]]
    assert layout.wgmma().element(warp=2, lane=5, register=6) == (41, 10)
    assert layout.tmem_scales().element(lane=101, column=1, byte=2) == (37, 2)
    assert layout.tmem_scales().trace(37, 2).count("column 1, byte 2") == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layout.mma().locate(16, 0), "m=16 is out of range; pass 0 to 15"),
        (lambda: layout.mma().locate(0, [-1]), "n=-1 is out of range"),
        (lambda: layout.mma().locate(0.5, 0), "m=0.5 is not an integer"),
        (lambda: layout.mma().locate(1), "needs both m and n"),
        (lambda: layout.mma().element(lane=3), "lane=3 holds 4 cells, not one; add some of register"),
        (lambda: layout.mma().element(bank=3), "field='bank' is unknown; choose from 'lane'"),
        (lambda: layout.mma().where(lane=32), "lane=32 is out of range"),
        (lambda: layout.scale_swizzle(rows=3).element(byte=4), "byte=4 holds no cell"),
        (lambda: layout.mma("e"), "operand='e' is unknown"),
        (lambda: layout.mma("a", "int3"), "dtype='int3' is unknown"),
        (lambda: layout.mma("d", shape=(16, 12)), "whole 16 x 8 fragments"),
        (lambda: layout.mma("d", shape="16"), "not two sizes"),
        (lambda: layout.wgmma("b"), "never in registers"),
        (lambda: layout.wgmma("a", "e2m1"), "not an operand of wgmma"),
        (lambda: layout.ldmatrix(trans=True, dtype="e4m3"), "moves 16-bit values"),
        (lambda: layout.mma_scales("a", thread_id=2), "thread_id=2 .* from 0 to 1"),
        (lambda: layout.mma_scales("a", 2, byte_id=1), "byte_id=1 .* multiple of 2"),
        (lambda: layout.microblocks(k=40), "k=40 .* multiple of 16"),
        (lambda: layout.nibbles(4096, 4096), "describe a smaller part"),
        (lambda: layout.gate_up(12, 8), "n=12 .* multiple of 8"),
        (lambda: layout.shared_memory("128B", row_bytes=64), "row_bytes=64 .* multiple of 128"),
        (lambda: layout.shared_memory(pad=16), "only for swizzle='linear'"),
        (lambda: layout.shared_memory().conflicts(range(8), 8), "lane 0 reads address 8"),
        (lambda: layout.shared_memory().conflicts(0, range(64), 1), "1 to 32 lanes"),
        (lambda: layout.tmem_load("16x256b", 64), "repeats=64 is unknown"),
        (lambda: layout.tmem_scales(256, 260), "blocks=260 .* to 256"),
        (lambda: layout.fragment(lambda lane, i: (lane // 2, i), 2), r"cell \(0, 0\) .* 2 times"),
        (lambda: layout.fragment(lambda lane, i: (lane / 2, i), 2), "dividing with //"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

"""The epilogue's answers, against the kernels themselves and against designs worked out by hand."""

import numpy as np
import pytest

from nvfp4 import layout
from nvfp4.cuda_kernels.host.families import FAMILIES, SM80, SM90, SM100, SM120
from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu
from nvfp4.reference.emulator.instructions import memory
from tests.cuda_kernels.rigs import TILES, Rig
from tests.support import EMULATED, random_pair, random_x, run_and_compare

# Between them: one strip a warp and two, and warps that divide the tokens.
QUICK = SM80.tile("16x128x256"), SM90.tile("16x128x256"), SM100.tile("16x128x256"), SM120.tile("16x64x256")


def storing_threads(tile, rng, monkeypatch):
    """[token, output]: the thread that stored each float32 result of one whole tile in the emulator."""
    rig, stores, results = Rig(tile.backend, tile, sms=tile.ctas), [], []
    write, launch = memory.write_global, EmulatedGpu.launch

    def watched_write(warp, addresses, data):
        lanes = np.flatnonzero(warp.active)
        threads = warp.cta.rank * tile.consumer_threads + 32 * warp.index + lanes
        stores.append(np.stack(np.broadcast_arrays(addresses[:, ::4], threads[:, None])).reshape(2, -1))
        write(warp, addresses, data)

    def watched_launch(self, spec, arguments, grid, stream):
        with monkeypatch.context() as patch:
            if hasattr(arguments, "gemm"):
                results.append(arguments.gemm.out0)
                patch.setattr(memory, "write_global", watched_write)
            launch(self, spec, arguments, grid, stream)

    monkeypatch.setattr(EmulatedGpu, "launch", watched_launch)
    shape = tile.tokens, tile.rows // 2
    x, pair = random_x(rng, shape[0], 64, rig.x_dtypes[0]), random_pair(rng, shape[1], 64)
    run_and_compare("gate_up_swiglu", x, pair, rig, split_k=1, out_dtype="float32")
    addresses, threads = np.concatenate(stores, 1)
    order = np.argsort(addresses)
    np.testing.assert_array_equal(addresses[order], results[0] + 4 * np.arange(shape[0] * shape[1]))
    return threads[order].reshape(shape)


@pytest.mark.parametrize(
    "tile",
    [
        pytest.param(tile, id=f"{kernel}-{tile}", marks=EMULATED + [pytest.mark.slow] * (tile not in QUICK))
        for kernel, tiles in TILES.items()
        for tile in tiles
    ],
)
def test_the_answers_are_what_the_kernel_does(tile, rng, monkeypatch):
    seen, answers = storing_threads(tile, rng, monkeypatch), layout.epilogue(tile.family, str(tile))
    np.testing.assert_array_equal(answers.locate().thread, seen)
    assert answers.threads == len(np.unique(seen))
    for thread in (0, 37, answers.threads - 1):
        np.testing.assert_array_equal(answers.positions(thread), np.argwhere(seen == thread))
    # A fragment is 8 tokens by every other output of a block, and each result has two accumulators.
    assert set(2 * np.unique(seen[:8, :16:2], return_counts=True)[1]) == {answers.values_per_subtile}
    assert answers.contiguous == np.argmax(seen[0] != seen[0, 0])
    assert answers.sixteen_contiguous == answers.whole_microblock == (seen[0, :16] == seen[0, 0]).all()
    for token, block in np.ndindex(tile.tokens, tile.rows // 32):
        assert answers.sharing(token, block) == tuple(np.unique(seen[token, 16 * block : 16 * block + 16]))


def test_our_kernels_in_words():
    two_strips, one_strip = str(layout.epilogue("sm120", "32x128")), layout.epilogue("sm90").report(37)
    assert "Thread 0 owns 16: tokens 0-1, 8-9, 16-17, 24-25 x outputs 0-1." in two_strips
    assert "8 threads: lanes 0, 4, ..., 28 of warp 0. Shuffles" in two_strips
    assert "Thread 37 owns 4: tokens 2-3, 10-11 x output 3." in one_strip
    assert "16 threads: lanes 1, 5, ..., 29 of warps 0-1. That takes shared memory" in one_strip


@pytest.mark.parametrize("kernel", TILES)
def test_any_tile_of_a_plan_is_known(kernel):
    for tile in TILES[kernel] + FAMILIES[kernel].tiles_for("fp8"):
        found = layout.epilogue(kernel, (tile.tokens, tile.rows, tile.stage_k))
        assert (found.shape, found.threads) == (
            (tile.tokens, tile.rows // 2),
            tile.ctas * tile.consumer_threads,
        )


def test_a_released_name_of_a_tile_still_works():
    assert layout.epilogue("sm90", "128x128x128").shape == (128, 64)
    assert layout.epilogue("sm90", "192x256x64").shape == (192, 128)
    assert layout.epilogue("sm90_fp8", "16x192x256").shape == (16, 96)


def test_two_up_subtiles_of_a_tcgen05_tile_make_a_microblock():
    design = layout.epilogue_design("tcgen05", (128, 128), threads=128, subtile=8)
    assert (design.values_per_subtile, design.subtiles_per_microblock) == (8, 2)
    assert design.positions(77).tolist() == [[77, output] for output in range(64)]
    assert design.sixteen_contiguous and design.whole_microblock
    assert design.sharing(77, 3) == (77,)
    assert design.locate(77, range(16, 32)).subtile.tolist() == [5] * 8 + [7] * 8
    assert "Yes, from 2 up subtiles" in str(design)
    np.testing.assert_array_equal(design.element(thread=77, value=[0, 63]), ([77, 77], [0, 63]))


@pytest.mark.parametrize(
    ("design", "options", "values", "contiguous", "whole", "sharing"),
    [
        (("tcgen05", "128x128", 128, 32), {"group": 1}, 32, 64, True, [0]),
        (("tcgen05", "128x256", 256, 16), {}, 16, 64, True, [0]),
        (("tcgen05", "128x128", 256), {"warp_tile": "32x16"}, 8, 8, False, [0, 128]),
        (("tcgen05", "128x96", 256), {}, 8, 24, False, [0, 128]),  # outputs 16-23, and 24-31
        (("tcgen05", "128x48"), {}, 8, 24, False, [0]),  # the next tile has the rest
        (("tcgen05", "128x128"), {"load": "16x256b"}, 4, 2, False, [0, 1, 2, 3]),
        (("tcgen05", "128x128", 256), {"group": 64}, 8, 0, False, [0, 128]),
        (("tcgen05", "128x64"), {"weights": "m", "group": 16}, 8, 0, False, range(32, 64)),
        (("wgmma", "128x128", 256), {}, 4, 2, False, [0, 1, 2, 3]),
        (("wgmma", "64x64", 128, 16), {"group": 1}, 8, 1, False, [0, 1, 2, 3]),
        (("mma", "64x128"), {"warp_tile": (32, 32)}, 4, 2, False, [64, 65, 66, 67]),
        (("mma", "64x8", 32), {"weights": "m"}, 4, 1, False, range(0, 32, 4)),
        (("wmma_gfx12", "16x64", 32), {}, 8, 1, False, range(16)),
        (("wmma_gfx12", "64x16", 32), {"weights": "m"}, 8, 8, False, [0, 16]),
    ],
)
def test_designs(design, options, values, contiguous, whole, sharing):
    found = layout.epilogue_design(*design, **options)
    assert (found.values_per_subtile, found.contiguous, found.whole_microblock) == (values, contiguous, whole)
    assert (found.pairs_in_thread, found.sixteen_contiguous) == (contiguous > 0, contiguous >= 16)
    assert found.sharing(0, 1) == tuple(sharing)
    assert ("microblock?\n   Yes" in str(found)) == whole


def test_the_report_gives_the_reason():
    assert "are in threads 0 and 128" in str(layout.epilogue_design("tcgen05", "128x128", 256, group=64))
    assert "Microblock 1 of token 0" in str(layout.epilogue_design("tcgen05", "128x96", 256))
    assert "ends 8 outputs into a microblock" in str(layout.epilogue_design("tcgen05", "128x48"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layout.epilogue("reference"), "backend='reference' is unknown; choose from 'sm80'"),
        (lambda: layout.epilogue("sm90", "24x128"), "not one of the sm90 kernel's; choose from 16x128x256"),
        (lambda: layout.epilogue("sm120").positions(64), "thread=64 .* from 0 to 63"),
        (lambda: layout.epilogue("sm120").sharing(0, 2), "microblock=2 .* from 0 to 1"),
        (lambda: layout.epilogue_design("tcgen05", "64x128"), "only 128 is modelled"),
        (lambda: layout.epilogue_design("tcgen05", "128x128", 64), "threads=64 .* multiple of 128"),
        (lambda: layout.epilogue_design("tcgen05", "128x128", 384), "does not divide evenly among 12 warps"),
        (lambda: layout.epilogue_design("tcgen05", "128x128", subtile=24), "does not divide a warp's 128"),
        (lambda: layout.epilogue_design("tcgen05", "128x128", group=128), "pass a divisor of 64"),
        (lambda: layout.epilogue_design("wgmma", "64x64", subtile=4), "subtile=4 .* multiple of 8"),
        (lambda: layout.epilogue_design("wgmma", "64x64", warp_tile="32x32"), "a wgmma warp has 16"),
        (lambda: layout.epilogue_design("wgmma", "64x64", load="32x32b"), "leave it out"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()

"""Tensor maps of the type `16U4_ALIGN16B`, and tensor copies that feed tcgen05."""

import numpy as np
import pytest

from nvfp4.reference.emulator import EmulationError, TiledArray, launch
from nvfp4.reference.emulator.tensor_maps import TensorMap
from tests.reference.emulator.operands import Scaled
from tests.reference.emulator.snippets import module
from tests.reference.emulator.test_byte_tcgen05 import PLAIN, SCALED, ByteCase
from tests.reference.emulator.test_tcgen05 import FULL, IMAGE, OUTPUT, SLOT, B, Case

LOAD = "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes"

# A box of 8 rows lands on zeros. Each thread returns the first 8 bytes of its 16.
BODY = f"""shl.b32 r0, tid, 4; st.shared.v4.b32 [r0], {{0, 0, 0, 0}}; fence.proxy.async;
@first mbarrier.init.shared.b64 [1024], 1; bar.sync 0;
@first mbarrier.arrive.expect_tx.shared.b64 _, [1024], 512;
@first {LOAD} [0], [tensor, {{128, 2}}], [1024];
mbarrier.try_wait.parity.shared.b64 p, [1024], 0;
ld.shared.b64 w0, [r0]; mad.wide.u32 w1, tid, 8, base; st.global.b64 [w1], w0;"""
PACKED = np.random.default_rng(0).integers(1, 256, (9, 128), np.uint8)


def copied(body=BODY, target="sm_100a", swizzle=0):
    found, tiled = np.empty((8, 8, 8), np.uint8), TiledArray(PACKED, (8, 128), swizzle, padded_nibbles=True)
    launch(module(body, target), [found, tiled], grid=1, block=64, shared_bytes=2048)
    return found


@pytest.mark.parametrize("target", ["sm_100a", "sm_120a"])
@pytest.mark.parametrize("swizzle", [0, 128])
def test_every_8_bytes_take_16_and_rows_beyond_the_tensor_are_zero(target, swizzle):
    expected = np.pad(PACKED[2:, 64:], ((0, 1), (0, 0))).reshape(8, 8, 8)
    if swizzle:
        expected = np.stack([row[np.arange(8) ^ index] for index, row in enumerate(expected)])
    assert np.array_equal(copied(target=target, swizzle=swizzle), expected)


def test_columns_beyond_the_tensor_are_zero():
    assert not copied(BODY.replace("{128, 2}", "{256, 0}")).any()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("w0, [r0]", "w0, [r0+8]", "uninitialised value is stored.*shared byte"),
        ("[1024], 512", "[1024], 1024", "deadlock:\n.* lacks 0 arrivals and 512 bytes"),
        ("{128, 2}", "{64, 2}", "starts at nibble 64"),
        ("[0], [tensor", "[64], [tensor", "misaligned: this copy's shared address"),
        ("[1024];", "[1024]; @first st.shared.b32 [8], 0;", "overwritten before its copy was awaited"),
        (
            f"{LOAD} [0], [tensor, {{128, 2}}], [1024]",
            "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [tensor, {0, 0}], [0]",
            "can only be loaded from",
        ),
    ],
    ids=lambda text: text[:24],
)
def test_faults(old, new, message):
    assert old in BODY
    with pytest.raises(EmulationError, match=message):
        copied(BODY.replace(old, new))


def test_targets():
    to_cluster = BODY.replace("shared::cta", "shared::cluster")
    assert np.array_equal(copied(to_cluster), copied())
    with pytest.raises(EmulationError, match=r"sm_120a copies padded nibbles only to a \.shared::cta"):
        copied(to_cluster, "sm_120a")
    with pytest.raises(EmulationError, match="sm_90a does not have"):
        copied(target="sm_90a")


@pytest.mark.parametrize(
    ("array", "box", "swizzle", "message"),
    [
        (PACKED, (8, 64), 0, "box row of 128 nibbles"),
        (PACKED, (8, 256), 0, "box row of 128 nibbles"),
        (PACKED, (8, 128), 64, "swizzle"),
        (PACKED[:, :96], (8, 128), 0, "rows in multiples of 128 nibbles"),
        (np.zeros((8, 80), np.uint8)[:, :64], (8, 128), 0, "multiples of 32 bytes"),
        (PACKED.view(np.uint16), (8, 128), 0, "items of 1 byte"),
    ],
)
def test_illegal_maps(array, box, swizzle, message):
    with pytest.raises(ValueError, match=message):
        TiledArray(array, box, swizzle, padded_nibbles=True)


def test_the_address_is_a_multiple_of_32():
    with pytest.raises(EmulationError, match="multiples of 32 bytes"):
        TensorMap(16, 1, (128,), (), (128,), 0, True)


@pytest.mark.parametrize(("kind", "swizzle"), [(PLAIN, 128), (SCALED, 128), ("mxf4.block_scale", 64)])
def test_a_tensor_copy_feeds_the_mma(kind, swizzle):
    """A comes from its packed rows of 64 bytes, padded or dense."""
    padded = swizzle == 128
    case = ByteCase(kind) if padded else Case(block=32, kind=kind, width=64)
    tiled = TiledArray(Scaled(case.a.codes, None).packed, (128, swizzle), swizzle, padded)
    body = case.body.replace(f"[{FULL}], {IMAGE};", f"[{FULL}], {IMAGE - B + 128 * 64};").replace(
        f"[0], [w0], {IMAGE}, [{FULL}];",
        f"[{B}], [w0+{B}], {IMAGE - B}, [{FULL}]; @first {LOAD} [0], [tensor, {{0, 0}}], [{FULL}];",
    )
    launch(module(body, "sm_100a"), [case.words, tiled], grid=1, block=128, shared_bytes=SLOT + 8)
    assert np.array_equal(case.words[OUTPUT:].view(np.uint32).reshape(128, -1), case.expected)

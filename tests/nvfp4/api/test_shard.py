import numpy as np
import pytest

import nvfp4
from nvfp4._api.shard import shard
from nvfp4.reference.arrays import to_numpy
from nvfp4.reference.tensor import tensor_to_numpy
from tests.support import assert_bits

AXES = {"experts": 0, "rows": 1, "k": 2}


def experts(rng, format):
    return nvfp4.stack([nvfp4.quantize(rng.standard_normal((6, 384)) * 3**e, format) for e in range(6)])


def values(q):
    return nvfp4.dequantize(tensor_to_numpy(q))


@pytest.mark.parametrize("by", AXES)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp4", "nf4", "fp8"])
def test_shards_join_into_the_whole(rng, library, format, by):
    q = experts(rng, format)
    parts = [shard(library(q), index, 3, by=by) for index in range(3)]
    assert all(library.owns(part.codes) and library.owns(part.scales) for part in parts)
    assert len({part.shape for part in parts}) == 1
    assert_bits(np.concatenate([values(part) for part in parts], AXES[by]), values(q))
    assert_bits(np.concatenate([to_numpy(part.codes) for part in parts], AXES[by]), q.codes)


def test_a_shard_has_its_own_memory_and_keeps_the_global_scale(rng):
    q = nvfp4.quantize(rng.standard_normal((4, 32)), recipe="compressed_tensors")
    part = shard(q, 1, 2)
    assert not np.shares_memory(part.codes, q.codes) and not np.shares_memory(part.scales, q.scales)
    assert (part.global_scale, part.global_kind) == (q.global_scale, "divide")


def test_global_scales_on_a_gpu_are_divided_there(rng, gpu_library):
    q = experts(rng, "nvfp4")
    moved = nvfp4.QuantizedTensor(*map(gpu_library, (q.codes, q.scales, q.global_scale)))
    part = shard(moved, 1, 3, by="experts")
    assert gpu_library.owns(part.global_scale)
    assert_bits(part.global_scale, q.global_scale[2:4])


def test_unequal_shards_of_rows_and_of_k_match(rng):
    gate, down = (nvfp4.quantize(rng.standard_normal(shape)) for shape in ((112, 32), (32, 112)))
    rows = [shard(gate, index, 3, multiple_of=16) for index in range(3)]
    columns = [shard(down, index, 3, by="k", multiple_of=16) for index in range(3)]
    assert [q.shape[0] for q in rows] == [q.shape[1] for q in columns] == [48, 32, 32]
    assert_bits(np.concatenate([values(q) for q in rows]), values(gate))
    assert_bits(np.concatenate([values(q) for q in columns], 1), values(down))


def test_nf4_blocks_that_straddle_rows_are_cut_only_between_blocks(rng):
    q = nvfp4.quantize(rng.standard_normal((6, 48)), "nf4")
    assert_bits(np.concatenate([values(shard(q, index, 2, multiple_of=2)) for index in (0, 1)]), values(q))
    for options in {}, {"by": "k"}:
        with pytest.raises(ValueError, match="straddle rows"):
            shard(q, 1, 2, **options)


def test_grouped_activations_keep_their_groups(rng):
    q = nvfp4.quantize(rng.standard_normal((4, 32)), expert_offsets=[1, 3])
    assert_bits(values(shard(q, 1, 2, by="k")), values(q)[:, 16:])
    with pytest.raises(ValueError, match="grouped"):
        shard(q, 0, 2)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((2, 2), {}, ValueError, "no shard 2"),
        ((-1, 2), {}, ValueError, "no shard -1"),
        ((0, 2.0), {}, TypeError, "not an integer"),
        ((0, 4), {}, ValueError, "equal multiples of 1"),
        ((0, 2), {"by": "k"}, ValueError, "equal multiples of 16"),
        ((0, 2), {"by": "k", "multiple_of": 8}, ValueError, "multiple of 16"),
        ((0, 4), {"by": "k", "multiple_of": 16}, ValueError, "at least 4"),
        ((0, 2), {"multiple_of": 0}, ValueError, "multiple_of=0"),
        ((0, 2), {"by": "experts"}, ValueError, "no experts"),
        ((0, 2), {"by": "columns"}, ValueError, "unknown"),
    ],
)
def test_bad_shards_are_refused(rng, arguments, options, error, words):
    with pytest.raises(error, match=words):
        shard(nvfp4.quantize(rng.standard_normal((6, 48))), *arguments, **options)

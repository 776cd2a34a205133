import numpy as np
import pytest
import safetensors

import nvfp4
from nvfp4.reference.arrays import to_numpy
from tests.nvfp4.api.test_swizzle import by_offsets
from tests.nvfp4.backends.test_streams import Streams
from tests.support import E2M1, SCALE_ONE, Library, assert_bits, assert_same_tensor, random_tensor


def foreign(rng, shape, order="nk", nibble_order="low_first", scale_layout="linear"):
    """Codes and scales as another library would store them, and their values before the global scale."""
    *leading, k = shape
    codes = rng.integers(0, 16, shape, np.uint8)
    scales = rng.integers(1, 0x7F, (*leading, k // 16), np.uint8)
    steps = np.repeat(scales.view("float8_e4m3fn").astype(np.float32), 16, -1)
    even, odd = (1, 16) if nibble_order == "low_first" else (16, 1)
    packed = even * codes[..., 0::2] + odd * codes[..., 1::2]
    if scale_layout == "128x4":
        scales = by_offsets(scales, padding=0xFF)
    elif order == "kn":
        scales = scales.mT
    return packed.mT if order == "kn" else packed, scales, np.float32(E2M1)[codes] * steps


@pytest.mark.parametrize("shape", [(130, 80), (3, 24, 48)], ids=str)
@pytest.mark.parametrize("order", ["nk", "kn"])
@pytest.mark.parametrize("nibble_order", ["low_first", "high_first"])
@pytest.mark.parametrize("scale_layout", ["linear", "128x4"])
def test_every_arrangement(rng, library, shape, order, nibble_order, scale_layout):
    options = {"order": order, "nibble_order": nibble_order, "scale_layout": scale_layout}
    codes, scales, values = foreign(rng, shape, **options)
    divisor = np.float32([0.5, 2, 8]).reshape(3, 1, 1) if len(shape) == 3 else np.float32([4])
    given = library(codes), library(scales), library(divisor)
    q = nvfp4.from_packed(*given, global_kind="divide", **options)
    for part in (q.codes, q.scales):
        assert library.owns(part)
        assert part.is_contiguous() if library.name.startswith("torch") else part.flags.c_contiguous
    assert_bits(nvfp4.dequantize(q), values / divisor)
    for after, before in zip(given, (codes, scales, divisor), strict=True):
        assert_bits(after, before)


@pytest.mark.parametrize(("nibble_order", "expected"), [("low_first", [1, 6]), ("high_first", [6, 1])])
def test_a_byte_of_a_kn_weight_holds_two_neighbours_along_k(nibble_order, expected):
    codes, scales = np.zeros((8, 3), np.uint8), np.full((1, 3), SCALE_ONE, np.uint8)
    codes[2, 1] = 0x72
    w = nvfp4.pack(nvfp4.from_packed(codes, scales, order="kn", nibble_order=nibble_order), device="cpu")
    weight = np.zeros((16, 3), np.float32)
    weight[4:6, 1] = expected
    assert_bits(nvfp4.gemm(np.eye(16, dtype=np.float32), w), weight)


@pytest.mark.parametrize("name", ["numpy", "torch-cpu", pytest.param("torch-cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("narrow", [False, True])
def test_dtypes(rng, name, narrow):
    library, options = Library(name), {"order": "kn", "nibble_order": "high_first"}
    codes, scales, values = foreign(rng, (5, 32), **options)
    codes, scales = library(codes.view(np.int8)), library(scales.view("float8_e4m3fn" if narrow else "int8"))
    if narrow and name != "numpy":
        if not hasattr(library.module, "float4_e2m1fn_x2"):
            pytest.skip("this torch has no FP4 dtype")
        codes = codes.view(library.module.float4_e2m1fn_x2)
    assert_bits(nvfp4.dequantize(nvfp4.from_packed(codes, scales, **options)), values)


@pytest.mark.parametrize("leading", [(), (3,)], ids=str)
@pytest.mark.parametrize("held", [(256, 8), (64, 32)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_swizzled_scales_beside_kn_codes(rng, library, leading, held, transposed):
    codes, scales, values = foreign(rng, (*leading, 130, 80), "kn", scale_layout="128x4")
    scales = scales.reshape(*leading, *held)
    scales = library(scales.mT if transposed else scales)
    q = nvfp4.from_packed(library(codes), scales, order="kn", scale_layout="128x4")
    assert_bits(nvfp4.dequantize(q), values)


def test_bytes_that_are_in_order_are_not_copied(rng):
    q = random_tensor(rng, 6, 32)
    same = nvfp4.from_packed(q.codes.T, q.scales.T, q.global_scale, order="kn")
    assert_same_tensor(same, q)
    assert np.shares_memory(same.codes, q.codes) and np.shares_memory(same.scales, q.scales)


@pytest.mark.parametrize(
    ("codes", "scales", "options", "message"),
    [
        ((32, 24), (4, 24), {}, r"\(4, 24\).*need \(32, 3\).*fit order='kn'"),
        ((32, 5), (4, 5), {}, "K=10.*fit order='kn'"),
        ((24, 32), (24, 4), {"order": "kn"}, "fit order='nk'"),
        ((32, 24), (24, 4), {"order": "kn"}, "swap the last two axes of scales"),
        ((64, 12), (4, 24), {"order": "kn"}, r"\[K, N/2\]"),
        ((24, 32), (128, 4), {}, "scale_layout='128x4'"),
        ((24, 32), (24, 2), {}, r"need \(24, 4\)"),
        ((24, 0), (24, 0), {}, "K=0"),
        ((64,), (8,), {}, r"reshape it to \[..., N, K/2\]"),
        ((24, 32), (24, 4), {"scale_layout": "128x4"}, r"scales has shape \(24, 4\).*\(512,\)"),
        ((64, 128), (32, 32), {"order": "kn", "scale_layout": "128x4"}, r"ambiguous.*\(1024,\)"),
        ((2, 128, 128), (64, 64), {"order": "kn", "scale_layout": "128x4"}, "ambiguous"),
        ((2, 100, 32), (2, 32, 16), {"scale_layout": "128x4"}, "ambiguous.*torchao"),
        ((3, 32, 5), (3, 4, 5), {"order": "kn", "global_scale": np.ones(5)}, "E=3"),
        ((24, 32), (24, 4), {"order": "KN"}, "order='KN'"),
        ((24, 32), (24, 4), {"nibble_order": True}, "nibble_order=True"),
        ((24, 32), (24, 4), {"scale_layout": "8x4"}, "scale_layout='8x4'"),
        ((24, 32), (24, 4), {"global_kind": "add"}, "global_kind='add'"),
    ],
)
def test_bad_shapes_and_options(codes, scales, options, message):
    with pytest.raises(ValueError, match=message):
        nvfp4.from_packed(np.zeros(codes, np.uint8), np.zeros(scales, np.uint8), **options)


@pytest.mark.parametrize(
    ("codes", "scales", "message"),
    [
        ("int32", "uint8", "codes has dtype int32"),
        ("float4_e2m1fn", "uint8", "codes has dtype float4_e2m1fn;"),  # one code a byte
        ("uint8", "float32", "scales has dtype float32"),
        ("uint8", "float8_e8m0fnu", "scales has dtype float8_e8m0fnu"),
    ],
)
def test_bad_dtypes(codes, scales, message):
    with pytest.raises(TypeError, match=message):
        nvfp4.from_packed(np.ones((2, 8), codes), np.ones((2, 1), scales))


def test_codes_and_scales_must_be_together(rng):
    q = random_tensor(rng, 2, 16)
    with pytest.raises(ValueError, match="numpy array on the CPU and scales is a torch array"):
        nvfp4.from_packed(q.codes, Library("torch-cpu")(q.scales))


def test_imports_follow_the_stream_and_do_not_wait(rng, gpu_library):
    options = {"order": "kn", "nibble_order": "high_first", "scale_layout": "128x4"}
    codes, scales, values = foreign(rng, (3, 130, 80), **options)
    factors = np.float32([0.5, 2, 8])
    source, streams = gpu_library(codes), Streams(gpu_library)
    given = gpu_library(np.zeros_like(codes)), gpu_library(scales), gpu_library(factors)

    def work():
        q = nvfp4.from_packed(*given, **options)
        on_host = nvfp4.QuantizedTensor(q.codes[2], q.scales[2], factors[2])
        return nvfp4.dequantize(nvfp4.stack([q[0], q[1], on_host])), nvfp4.swizzle_scales(q.scales)

    streams.synchronize()
    with streams.current():
        work()  # compiling, and filling the allocator's pool, may wait
        streams.delay()
        given[0][...] = source
        decoded, swizzled = work()
        assert streams.busy()
    streams.synchronize()
    assert_bits(decoded, values * factors[:, None, None])
    assert_bits(swizzled, np.where(scales == 0xFF, 0, to_numpy(given[1])))


@pytest.mark.parametrize("layer", ["gate_up_proj", "down_proj"])
def test_modelopt_stacked_experts(golden, layer):
    folder, name = golden / "checkpoints/modelopt_gpt_oss_3d", f"model.layers.0.mlp.experts.{layer}"
    stored = dict(safetensors.deserialize((folder / "model.safetensors").read_bytes()))
    codes, scales, factor = (
        np.frombuffer(stored[name + suffix]["data"], dtype).reshape(stored[name + suffix]["shape"])
        for suffix, dtype in [("", "uint8"), ("_weight_scale", "float8_e4m3fn"), ("_weight_scale_2", "<f4")]
    )
    q = nvfp4.from_packed(codes, scales, factor, order="kn")
    assert np.array_equal(nvfp4.dequantize(q).mT, np.load(folder / "expected.npz")[f"{name}.dequant"])


def batch_last(rng, batches, rows=130, k=80):
    """Codes, linear scales and permuted scales as GPU MODE's problems make them, and the values."""
    codes, scales, values = foreign(rng, (batches, rows, k))
    tiles = np.full((batches, -(-rows // 128), -(-k // 64), 32, 4, 4), 0xFF, np.uint8)
    permuted = tiles.transpose(3, 4, 1, 5, 2, 0)
    batch, row, block = np.indices(scales.shape)
    permuted[row % 32, row % 128 // 32, row // 128, block % 4, block // 4, batch] = scales
    return codes.transpose(1, 2, 0), scales.transpose(1, 2, 0), permuted, values


@pytest.mark.parametrize("batches", [1, 3, 8])
@pytest.mark.parametrize("in_torch", [False, True])
def test_gpu_mode_s_tensors_need_no_options(rng, batches, in_torch):
    codes, *both, values = batch_last(rng, batches)
    if in_torch:
        torch = pytest.importorskip("torch")
        codes = torch.from_numpy(codes).view(torch.float4_e2m1fn_x2)
        both = [torch.from_numpy(scales).view(torch.float8_e4m3fn) for scales in both]
    for scales in both:
        assert_bits(to_numpy(nvfp4.dequantize(nvfp4.from_packed(codes, scales))), values)


def test_copies_of_gpu_mode_s_tensors_need_their_order_named(rng):
    codes, scales, permuted, values = (part.copy(order="C") for part in batch_last(rng, 3))
    with pytest.raises(ValueError, match=r"fit order='kn', or order='nkl'"):
        nvfp4.from_packed(codes, scales)
    assert_bits(nvfp4.dequantize(nvfp4.from_packed(codes, scales, order="nkl")), values)
    assert_bits(nvfp4.dequantize(nvfp4.from_packed(codes, permuted)), values)
    with pytest.raises(ValueError, match=r"have shape \(32, 4, 2, 4, 2, 3\)"):
        nvfp4.from_packed(codes, permuted[:, :, :1])
    with pytest.raises(ValueError, match=r"need \(130, 5, 3\)"):
        nvfp4.from_packed(codes, scales[:, :4], order="nkl")
    with pytest.raises(ValueError, match=r"order='nkl' needs \[N, K/2, L\]"):
        nvfp4.from_packed(codes[..., 0], scales[..., 0], order="nkl")

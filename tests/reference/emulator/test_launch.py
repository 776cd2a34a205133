"""`launch`, as a user meets it."""

import struct

import numpy as np
import pytest

from nvfp4.reference import emulator
from nvfp4.reference.emulator import EmulationError, TiledArray, launch
from tests.support import needs_toolchain

PTX = """.version 8.7
.target sm_90a
.address_size 64
.visible .entry scale(.param .u64 y, .param .u64 x, .param .f32 factor, .param .u32 count)
.maxntid 64, 1, 1
{
.reg .pred p; .reg .b32 i, n, v, f; .reg .b64 to, from;
ld.param.u64 to, [y]; ld.param.u64 from, [x]; ld.param.f32 f, [factor]; ld.param.u32 n, [count];
mov.u32 i, %tid.x; setp.ge.s32 p, i, n; @p ret;
mad.wide.u32 to, i, 4, to; mad.wide.u32 from, i, 4, from;
ld.global.f32 v, [from]; mul.f32 v, v, f; st.global.f32 [to], v;
}
.visible .entry tile(.param .u64 out, .param MAP) .reqnctapercluster 2
{
.shared .align 1024 .b8 box[256]; .shared .align 8 .b64 full;
.reg .pred p; .reg .b32 i, v; .reg .b64 to, tensor;
ld.param.u64 to, [out]; FIND; mov.u32 i, %tid.x; setp.eq.u32 p, i, 0;
@p mbarrier.init.shared.b64 [full], 1; @p mbarrier.arrive.expect_tx.shared.b64 _, [full], 256;
@p cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [box], [tensor, {4, 1}], [full];
bar.sync 0; mbarrier.try_wait.parity.shared.b64 p, [full], 0;
mad.wide.u32 to, i, 4, to; mov.u32 v, box; mad.lo.u32 v, i, 4, v; ld.shared.b32 v, [v]; st.global.b32 [to], v;
}"""
BY_VALUE = PTX.replace("MAP", ".align 64 .b8 map[128]").replace("FIND", "cvta.param.u64 tensor, map")
BY_POINTER = PTX.replace("MAP", ".u64 map").replace("FIND", "ld.param.u64 tensor, [map]")
X = np.arange(8, dtype=np.float32)
X.flags.writeable = False


def scale(arguments, ptx=BY_VALUE, **options):
    launch(ptx, arguments, **{"grid": 1, "block": 32, "entry": "scale", **options})


@pytest.mark.parametrize("scalars", [(2, 6), (2.0, np.int32(6)), (np.float32(2), struct.pack("<I", 6))])
def test_results_arrive_in_the_caller_s_array(scalars):
    y = np.full(8, -1, np.float32)
    scale([y, X, *scalars])
    assert y.tolist() == [0, 2, 4, 6, 8, 10, -1, -1]


def test_views_keep_their_place_and_their_bounds():
    both = np.arange(16, dtype=np.float32)
    scale([both[8:], both[4:8], 1, 4])
    assert both[8:12].tolist() == [4, 5, 6, 7]
    with pytest.raises(EmulationError, match="byte 19 of a 16-byte allocation"):
        scale([both[8:], both[4:8], 1, 5])


STRUCT = """.version 8.7
.target sm_100a
.address_size 64
.visible .entry k(.param .align ALIGN .b8 all[SIZE])
{
.shared .align 128 .b8 box[32]; .shared .align 8 .b64 full;
.reg .pred p; .reg .b16 h; .reg .b32 small, start; .reg .b64 to, tensor, v;
mov.b32 start, all; cvt.u64.u32 tensor, start; cvta.param.u64 tensor, tensor;
ld.param.u8 small, [all]; ld.param.u64 to, [all+8]; ld.param.u32 start, [all+20];
mbarrier.init.shared.b64 [full], 1; mbarrier.arrive.expect_tx.shared.b64 _, [full], 32;
cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
[box], [tensor+ALIGN, {start, small}], [full];
mbarrier.try_wait.parity.shared.b64 p, [full], 0; ld.shared.b64 v, [box+16]; st.global.b64 [to], v;
}"""
CODES = np.arange(256, dtype=np.uint8).reshape(4, 64)


def run_struct(fields, alignment=64):
    ptx = STRUCT.replace("ALIGN", str(alignment)).replace("SIZE", str(alignment + 128))
    launch(ptx, [fields], grid=1, block=1)


@pytest.mark.parametrize("alignment", [64, 128])
def test_a_struct_with_a_pointer_and_a_map_of_packed_nibbles(alignment):
    out, tensor = np.zeros(8, np.uint8), TiledArray(CODES, (2, 32), packed_nibbles=True)
    run_struct((np.uint8(1), out, (b"x", np.int32(64)), tensor), alignment)
    assert np.array_equal(out, CODES[2, 32:40])
    with pytest.raises(EmulationError, match="misaligned: a box starts at element 16"):
        run_struct((np.uint8(1), out, (b"x", np.int32(16)), tensor), alignment)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((np.uint8(1), (None, 3)), "field 1 of field 1 of argument 0 is 3, whose size"),
        (([1],), "field 0 of argument 0 is a list"),
        ((np.uint8(1), None), "argument 0 has 64 bytes, but the kernel takes 192"),
    ],
)
def test_a_struct_that_does_not_fit(fields, message):
    with pytest.raises(TypeError, match=message):
        run_struct(fields)


def test_torch_tensors_on_the_cpu():
    torch = pytest.importorskip("torch")
    out, codes = torch.zeros(3, 4, dtype=torch.bfloat16, requires_grad=True), torch.tensor(CODES)
    tensor = TiledArray(codes.view(torch.float8_e4m3fn)[1:, 16:], (2, 16))
    run_struct((np.uint8(0), out[1], (b"x", np.int32(16)), tensor))
    assert out.detach().view(torch.uint8).tolist() == [[0] * 8, CODES[2, 32:40].tolist(), [0] * 8]
    codes.resize_(1000)  # Its storage is still its own.
    with pytest.raises(TypeError, match="is on meta"):
        scale([torch.empty(8, device="meta"), X, 1, 1])


def test_null_empty_and_read_only_arrays():
    scale([None, X[:0], 1, -1])
    with pytest.raises(EmulationError, match="no allocation holds 0x0"):
        scale([None, X, 1, 1])
    with pytest.raises(EmulationError, match="read-only"):
        scale([X, X, 1, 1])


@pytest.mark.parametrize("ptx", [BY_VALUE, BY_POINTER])
def test_a_tiled_array_is_a_tensor_map(ptx):
    source, out = np.arange(1, 129, dtype=np.int32).reshape(8, 16)[:, :10], np.zeros((8, 8), np.int32)
    launch(ptx, [out, TiledArray(source, (8, 8), swizzle=32)], grid=2, block=64, entry="tile")
    expected = np.pad(source[1:, 4:], ((0, 1), (0, 2)))
    expected[4:] = np.roll(expected[4:], 4, 1)  # the swizzle swaps the halves of rows 4 to 7
    assert np.array_equal(out, expected)


@pytest.mark.parametrize(
    ("index", "value", "error", "message"),
    [
        (0, [1.0], TypeError, "argument 0 is a list"),
        (0, X[::2], ValueError, "not contiguous"),
        (0, X.astype(object), TypeError, "dtype object"),
        (0, X.astype(">f4"), TypeError, "little-endian"),
        (2, X, TypeError, "argument 2 is not a pointer"),
        (2, np.float64(1), TypeError, "has 8 bytes, but the kernel takes 4"),
        (2, np.int32(1), TypeError, r"declares it \.f32"),
        (3, 1.5, TypeError, r"declares it \.u32"),
        (3, 2**32, ValueError, "does not fit"),
        (3, b"1", TypeError, "has 1 bytes"),
    ],
)
def test_bad_arguments(index, value, error, message):
    arguments = [X.copy(), X, 1, 1]
    arguments[index] = value
    with pytest.raises(error, match=message):
        scale(arguments)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"entry": None}, ValueError, "use one of scale, tile"),
        ({"entry": "tile"}, TypeError, "tile takes 2 arguments, but got 4"),
        ({"ptx": b""}, TypeError, "decode it"),
        ({"ptx": "kernel.ptx"}, ValueError, r"no \.entry"),
        ({"grid": 0}, ValueError, "at least 1"),
        ({"grid": (1, 1, 1, 1)}, ValueError, "one to three"),
        ({"block": 32.0}, TypeError, "must be an integer"),
        ({"block": (32, 3)}, ValueError, "at most 64"),
        ({"cluster": 2}, ValueError, "does not divide"),
        ({"cluster": 32, "grid": 32}, ValueError, "16 CTAs"),
        ({"shared_bytes": -1}, ValueError, "shared_bytes=-1"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        scale([X.copy(), X, 1, 1], **options)


def test_a_declared_cluster_size_is_enforced():
    with pytest.raises(ValueError, match=r"reqnctapercluster is \(2, 1, 1\)"):
        launch(BY_POINTER, [None, None], grid=2, block=64, cluster=1, entry="tile")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((X, (2, 4)), "one side for each axis"),
        ((X[::2], (4,)), "contiguous"),
        ((X, (4,), 128), "as wide as a box row"),
    ],
)
def test_bad_tiled_arrays(fields, message):
    with pytest.raises(ValueError, match=message):
        TiledArray(*fields)


def test_the_public_names():
    assert emulator.__all__ == ["EmulationError", "EmulationWarning", "TiledArray", "launch"]


CUDA = """
__constant__ float weights[4] = {0.5f, 1.0f, 2.0f, 4.0f};
struct Bounds { int width; float floor; };

extern "C" __global__ void coordinates(int* out) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    out[(threadIdx.z * 6 + y) * 10 + x] = 10000 * threadIdx.z + 100 * y + x / 3;
}

extern "C" __global__ void softmax(float* y, const float* __restrict__ x, Bounds bounds, int* histogram) {
    extern __shared__ float sums[];
    __shared__ int counts[8];
    float kept[16], sum = 0;
    x += blockIdx.x * bounds.width;
    y += blockIdx.x * bounds.width;
    if (threadIdx.x < 8) counts[threadIdx.x] = 0;
    __syncthreads();
    for (int i = threadIdx.x, j = 0; i < bounds.width; i += blockDim.x, j++) {
        sum += kept[j] = expf(fmaxf(x[i], bounds.floor) * weights[i % 4]);
        atomicAdd(&counts[min((int)sqrtf(fabsf(x[i]) * 9), 7)], 1);
    }
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    if (threadIdx.x % warpSize == 0) sums[threadIdx.x / warpSize] = sum;
    __syncthreads();
    for (int i = threadIdx.x, j = 0; i < bounds.width; i += blockDim.x, j++)
        y[i] = kept[j] / (sums[0] + sums[1]);
    if (threadIdx.x < 8) atomicAdd(histogram + threadIdx.x, counts[threadIdx.x]);
}"""


@pytest.fixture(scope="module")
def compiled():
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(CUDA.encode(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=compute_80", b"-lineinfo"])
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.decode()


@needs_toolchain
def test_compiled_cuda_with_three_dimensional_ctas(compiled):
    out = np.zeros((4, 6, 10), np.int32)
    launch(compiled, [out], grid=(2, 2), block=(5, 3, 4), entry="coordinates")
    z, y, x = np.indices(out.shape)
    assert np.array_equal(out, 10000 * z + 100 * y + x // 3)


@needs_toolchain
def test_compiled_cuda_with_maths_atomics_and_local_and_constant_memory(compiled, rng):
    x = rng.standard_normal((3, 300), np.float32)
    y, histogram = np.zeros_like(x), np.zeros(8, np.int32)
    arguments = [y, x, struct.pack("<if", 300, -1), histogram]
    launch(compiled, arguments, grid=3, block=64, shared_bytes=8, entry="softmax")
    powers = np.exp(np.maximum(x, -1) * np.tile([0.5, 1, 2, 4], 75))
    np.testing.assert_allclose(y, powers / powers.sum(1, keepdims=True), rtol=1e-5)
    assert np.array_equal(histogram, np.bincount(np.sqrt(np.abs(x) * 9).astype(int).ravel(), minlength=8))

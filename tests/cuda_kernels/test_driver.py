"""Cards and drivers that we do not have, through a mock of the driver."""

import pytest

pytest.importorskip("numba_cuda")

import nvfp4
from nvfp4._backends import select
from nvfp4._backends.gpu.weights import DeviceWeights
from nvfp4._selfcheck.conversions import conversions_of
from nvfp4.cli import main
from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.host.families import FAMILIES, choose_schedule
from nvfp4.cuda_kernels.host.planner.schedule import Card, Problem
from nvfp4.cuda_kernels.runtime import compiler, driver, toolchain
from nvfp4.cuda_kernels.runtime.device import TiledTensor
from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu
from nvfp4.cuda_kernels.runtime.gpu import get_gpu
from tests.cuda_kernels.mock_driver import SHARED_BYTES, MockDriver, forget_the_driver
from tests.cuda_kernels.rigs import PLANNED
from tests.support import random_pair, random_tensor, random_x

SPEC = specs.Dequantize("float16")


@pytest.fixture
def mock(monkeypatch):
    yield lambda *card, **options: MockDriver(monkeypatch, *card, **options)
    forget_the_driver()


@pytest.fixture
def installed(monkeypatch):
    """Pretends that these versions of cuda-bindings and ptxas are installed."""

    def install(bindings, ptxas):
        monkeypatch.setattr(driver.bindings, "__version__", bindings)
        monkeypatch.setattr(toolchain, "versions", lambda: {"ptxas": ptxas})

    return install


@pytest.mark.parametrize(
    ("version", "bindings", "ptxas", "advice"),
    [
        (12040, "13.0.1", "13.0.88", r"CUDA 12\.4, .* cuda-bindings 13\.0\.1; .*'\.\[cuda12\]'"),
        (12090, "12.9.4", "13.0.88", r"CUDA 12\.9, .* ptxas 13\.0\.88; .*'\.\[cuda12\]'"),
        (11080, "12.9.4", "12.9.86", r"CUDA 11\.8, .* needs CUDA 12 or later; update the driver"),
    ],
)
def test_a_driver_that_is_too_old_is_named_with_the_remedy(
    rng, mock, installed, version, bindings, ptxas, advice
):
    card, weight = mock((9, 0), version), random_tensor(rng, 8, 32)
    installed(bindings, ptxas)
    with pytest.raises(ValueError, match=advice):
        nvfp4.pack(weight, backend="sm90")
    with pytest.warns(UserWarning, match=advice):
        assert nvfp4.pack(weight).backend == "reference"
    with pytest.raises(RuntimeError, match=advice):
        get_gpu(0)  # An array that is on the GPU already comes this way.
    assert {name for name, _ in card.calls} == {"cuInit", "cuDriverGetVersion"}


@pytest.mark.parametrize(("version", "packages"), [(12000, "12.9.1"), (13000, "13.5.1"), (13020, "12.9.1")])
def test_any_driver_of_the_same_or_a_later_major_release_will_do(mock, installed, version, packages):
    mock((9, 0), version)
    installed(packages, packages)
    assert select.locate("auto", None, None, False)[0] == "sm90"


@pytest.mark.parametrize(
    ("capability", "tensor", "cleared"),
    [
        ((10, 0), TiledTensor(0, 8, (64, 2, 3), (512, 9216), (64, 2, 1)), True),
        ((12, 1), TiledTensor(0, 2, (64, 2), (131072 - 144,), (64, 2)), True),
        ((12, 1), TiledTensor(0, 2, (64, 2), (131072 - 128,), (64, 2)), False),
        ((11, 0), TiledTensor(0, 1, (128, 2), (131072 - 96,), (128, 2), 128, padded_nibbles=True), True),
        ((10, 3), TiledTensor(0, 8, (64, 2, 30), (512, 9216), (64, 2, 1)), False),
        ((9, 0), TiledTensor(0, 8, (64, 2, 3), (512, 9216), (64, 2, 1)), False),
    ],
)
def test_bit_85_is_cleared_in_blackwell_s_maps_of_less_than_128_kb(mock, capability, tensor, cleared):
    mock(capability)
    encoded = int.from_bytes(get_gpu(0).tensor_map(tensor), "little")
    assert encoded ^ (2**1024 - 1) == cleared << 85


def test_the_largest_cluster_is_asked_once_for_ctas_that_fill_an_sm(mock):
    card = mock((9, 0), sms=16, max_cluster=4)
    gpu = get_gpu(0)
    assert not card.arguments_of("cuDevicePrimaryCtxRetain")
    assert gpu.max_cluster == gpu.max_cluster == 4
    ((_, config),) = card.arguments_of("cuOccupancyMaxPotentialClusterSize")
    ((_, _, allowed),) = card.arguments_of("cuFuncSetAttribute")
    assert config.sharedMemBytes == allowed == SHARED_BYTES and card.contexts == 0


def test_a_card_without_clusters_is_not_asked(mock):
    mock((8, 9))
    assert get_gpu(0).max_cluster == 1


@pytest.mark.parametrize("family", [FAMILIES[name] for name in PLANNED], ids=PLANNED)
@pytest.mark.parametrize("limit", [1, 2, 5])
def test_no_plan_has_a_larger_cluster_than_the_card(family, limit):
    def largest(card):
        problems = [Problem(m, panels, 16384) for m in (1, 40, 4096) for panels in (4, 896)]
        plans = [choose_schedule(problem, card, family, split) for problem in problems for split in (None, 8)]
        return max(plan.split_ctas * plan.tile.ctas for plan in plans)

    assert largest(Card(16, 400.0, limit)) == min(limit, largest(Card(16, 400.0)))


def test_weights_plan_for_their_own_card(rng, monkeypatch):
    device = EmulatedGpu("sm_90a")
    device.max_cluster = 3
    monkeypatch.setattr(device, "launch", lambda *_: None)
    w = DeviceWeights("sm90", device, random_pair(rng, 8, 4096), [None, None])
    assert nvfp4.plan(random_x(rng, 1, 4096), w, split_k=8).split_k == 3


@pytest.mark.parametrize(
    ("capability", "backend", "target", "start"),
    [((9, 0), "sm90", "sm_90a", b"\x7fELF"), ((15, 0), "sm80", "sm_90", b"//")],
)
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.lengthy
def test_only_a_card_that_the_toolkit_lacks_is_given_ptx(mock, capsys, capability, backend, target, start):
    card = mock(capability)
    chosen, gpu = select.locate("auto", None, None, False)
    gpu.kernel(SPEC)
    ((image,),) = card.arguments_of("cuModuleLoadData")
    assert (chosen, gpu.target) == (backend, target) and image.startswith(start)
    assert gpu.takes_ptx == (b"\n.target sm_90\n" in image and image.endswith(b"\0"))
    assert specs.Convert("e2m1", True) not in conversions_of(gpu)
    assert main(["info"]) == 0
    assert gpu.takes_ptx == ("sm_150a by way of sm_90 PTX" in capsys.readouterr().out)


def test_a_card_that_loses_its_backend_to_an_old_toolkit_says_so(mock, monkeypatch):
    mock((11, 0))
    known = toolchain.targets() - {"sm_110a"}
    monkeypatch.setattr(toolchain, "targets", lambda: known)
    with pytest.warns(UserWarning, match="sm_110a.*`cuda` extra.*'sm80' backend will run"):
        assert select.locate("auto", None, None, False)[0] == "sm80"
    with pytest.raises(ValueError, match=r"sm_110a.*`cuda` extra"):
        select.locate("sm100", None, None, False)


def test_a_build_for_an_unknown_target_names_the_remedy():
    with pytest.raises(toolchain.BuildError, match="does not know sm_150a; install a later toolkit"):
        compiler.compile_kernel(SPEC, "sm_150a")


@pytest.mark.slow
@pytest.mark.parametrize("x_dtype", ["bfloat16", "nvfp4"])
def test_the_portable_ptx_has_the_oracle_s_bits_and_compiles_for_a_later_card(rng, monkeypatch, x_dtype):
    """ptxas stands in for the driver's compiler, and an RTX 5090 for the card."""
    device = EmulatedGpu("sm_120a")
    device.target, texts, ptx = "sm_90", set(), device.ptx
    monkeypatch.setattr(device, "ptx", lambda spec: texts.add(ptx(spec)) or ptx(spec))
    w = DeviceWeights("sm80", device, random_pair(rng, 40, 592), [None, None])
    assert nvfp4.verify(random_x(rng, 3, 592, x_dtype), w)
    assert len(texts) >= 3
    for text in texts:
        assert "\n.target sm_90\n" in text and toolchain.assemble(text, "sm_120").cubin


def test_a_forked_process_is_told_why_it_has_no_gpu(rng, mock, monkeypatch):
    mock((9, 0))
    get_gpu(0)
    monkeypatch.setattr(
        driver.cu, "cuCtxGetCurrent", lambda: (driver.cu.CUresult.CUDA_ERROR_NOT_INITIALIZED, None)
    )
    with pytest.raises(RuntimeError, match=r"forked.*'spawn'"):
        nvfp4.pack(random_tensor(rng, 8, 32))

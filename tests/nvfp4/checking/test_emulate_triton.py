"""Triton's own launches inside `emulate`, against the oracle."""

import re
import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from nvfp4.reference.emulator import EmulationError, EmulationWarning
from nvfp4.testing import assert_bit_exact, emulate

triton, torch = pytest.importorskip("triton"), pytest.importorskip("torch")

from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from tests.nvfp4.checking import triton_kernels as kernels  # noqa: E402

pytestmark = [
    pytest.mark.emulated,
    pytest.mark.filterwarnings("ignore::nvfp4.reference.emulator.EmulationWarning"),
]

ADDERS = {"sm_80": "ampere", "sm_90": "hopper", "sm_100": "blackwell", "sm_120": "blackwell"}
BLOCKS = {"nvfp4": 16, "mxfp4": 32}


def cases(quick, *axes):
    """Every combination of the axes. All but the `quick` ones are in the slow tier."""
    return [pytest.param(*case, marks=[] if case in quick else pytest.mark.slow) for case in product(*axes)]


def quantized(rng, rows, k, format):
    """Returns a tensor whose global scale is 1, with its codes and its scales for torch."""
    q = nvfp4.quantize(
        rng.standard_normal((rows, k)), format=format, **({"global_scale": 1.0} if format == "nvfp4" else {})
    )
    scales = torch.from_numpy(q.scales.view(np.uint8))
    return q, torch.from_numpy(q.codes), scales.view(torch.float8_e4m3fn) if format == "nvfp4" else scales


def halves(rng, *shape):
    return torch.from_numpy(rng.standard_normal(shape)).bfloat16()


@pytest.mark.parametrize(("card", "format"), cases([("sm_100", "mxfp4")], ["sm_100", "sm_120"], BLOCKS))
def test_dot_scaled_with_pointers(rng, card, format):
    (a, *left), (b, *right) = quantized(rng, 128, 512, format), quantized(rng, 128, 512, format)
    out = torch.empty(128, 128)
    with emulate(card):
        kernels.scaled[1, 1](*left, *right, out, 128, 512, BLOCKS[format], BN=128, BK=128)
    assert_bit_exact(out, reference.matmul(a, b, summation="blackwell"))


def descriptors(codes, scales, block):
    rows, blocks = scales.shape
    tiled = (
        scales.view(rows // 128, 4, 32, blocks // 4, 4).transpose(1, 3).reshape(1, rows // 128, -1, 2, 256)
    )
    return (
        TensorDescriptor.from_tensor(codes, [128, 64]),
        TensorDescriptor.from_tensor(tiled, [1, 1, 128 // block // 4, 2, 256]),
    )


@pytest.mark.parametrize(
    ("card", "format"), cases([("sm_100", "nvfp4"), ("sm_120", "nvfp4")], ["sm_100", "sm_120"], BLOCKS)
)
def test_dot_scaled_with_tma(rng, card, format):
    (a, *left), (b, *right) = quantized(rng, 256, 512, format), quantized(rng, 128, 512, format)
    out, block = torch.empty(256, 128), BLOCKS[format]
    operands = *descriptors(*left, block), *descriptors(*right, block)
    with emulate(card):
        kernels.scaled_tma[2, 1](*operands, TensorDescriptor.from_tensor(out, [128, 128]), 512, block, BK=128)
    assert_bit_exact(out, reference.matmul(a, b, summation="blackwell"))


@pytest.mark.parametrize(
    ("card", "tile_rows", "majors"),
    cases([("sm_90", 64, "kn"), ("sm_100", 64, "mk")], ADDERS, [64, 128], ["kk", "kn", "mk"]),
)
def test_a_ragged_bf16_matmul(rng, card, tile_rows, majors):
    m, n, k = 144, 48, 208
    a = halves(rng, m, k) if majors[0] == "k" else halves(rng, k, m).T
    b = halves(rng, n, k) if majors[1] == "k" else halves(rng, k, n).T
    out = torch.empty(m, n)
    with emulate(card):
        grid = (triton.cdiv(m, tile_rows), 1)
        kernels.matmul[grid](a, b, out, m, n, k, *a.stride(), *b.stride(), tile_rows, 64, 64)
    assert_bit_exact(out, reference.matmul(a, b, summation=ADDERS[card]))


@pytest.mark.parametrize(("card", "specialize"), cases([("sm_100", True)], ADDERS, [False, True]))
def test_a_persistent_matmul_that_makes_its_own_maps(rng, card, specialize):
    a, b, out = halves(rng, 200, 128), halves(rng, 96, 128), torch.empty(200, 96)
    with emulate(card):
        kernels.persistent[(2,)](a, b, out, 200, 96, 128, 128, 64, specialize, num_stages=2)
    assert_bit_exact(out, reference.matmul(a, b, summation=ADDERS[card]))


@pytest.mark.slow
@pytest.mark.parametrize("card", ["sm_90", "sm_100"])
def test_a_cluster(rng, card):
    a, b, out = halves(rng, 256, 128), halves(rng, 128, 128), torch.empty(256, 128)
    with emulate(card):
        kernels.persistent[(1,)](a, b, out, 256, 128, 128, 256, 128, False, num_ctas=2)
    assert_bit_exact(out, reference.matmul(a, b, summation=ADDERS[card]))


@pytest.mark.parametrize("card", cases([("sm_100",)], ADDERS))
def test_a_product_that_feeds_another(rng, card):
    a, b, c, out = halves(rng, 128, 64), halves(rng, 64, 64), halves(rng, 64, 64), torch.empty(128, 64)
    with emulate(card):
        kernels.chained[(1,)](a, b, c, out)
    first = reference.matmul(a, b, summation=ADDERS[card])
    assert_bit_exact(out, reference.matmul(first, c, summation=ADDERS[card]))


@pytest.mark.parametrize("card", cases([("sm_100",)], ["sm_90", "sm_100", "sm_120"]))
def test_a_tma_store_that_adds(rng, card):
    a, b, out = halves(rng, 50, 128), halves(rng, 64, 128), torch.zeros(50, 64)
    with emulate(card):
        kernels.split_k[(2,)](*(TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b, out)))
    parts = [reference.matmul(a[:, k : k + 64], b[:, k : k + 64], summation=ADDERS[card]) for k in (0, 64)]
    assert_bit_exact(out, parts[0] + parts[1])


def test_tma_gathers_and_scatters_rows(rng):
    x, w, out = halves(rng, 80, 64), halves(rng, 64, 64), torch.zeros(64, 64)
    sources, targets = (torch.from_numpy(rng.permutation(count)[:64]).int() for count in (80, 64))
    maps = [TensorDescriptor.from_tensor(*pair) for pair in ((x, [1, 64]), (w, [64, 64]), (out, [1, 64]))]
    with emulate("sm_100"):
        kernels.routed[(1,)](*maps, sources, targets)
    assert_bit_exact(out[targets], reference.matmul(x[sources], w, summation="blackwell"))


def test_a_table_of_pointers_is_followed_within_its_tensors(rng):
    groups = [(halves(rng, 64, 64), halves(rng, 64, 64), torch.empty(64, 64)) for _ in range(2)]
    table = torch.tensor([[x.data_ptr() for x in group] for group in groups])
    with emulate("sm_80"):
        kernels.grouped[(2,)](table)
        for a, b, out in groups:
            assert_bit_exact(out, reference.matmul(a, b, summation="ampere"))
        table[1, 2] += 4
        with pytest.raises(EmulationError, match="out of bounds"):
            kernels.grouped[(2,)](table)


@pytest.mark.parametrize("a_dtype", [torch.float8_e4m3fn, torch.float16], ids=["shared", "registers"])
def test_hopper_s_fp8_product(rng, a_dtype):
    x, w = (
        nvfp4.quantize(rng.standard_normal((64, 128)), format, global_scale=1.0) for format in ("fp8", "fp4")
    )
    a, b = (torch.from_numpy(nvfp4.dequantize(q)) for q in (x, w))
    out = torch.empty(64, 64)
    with emulate("sm_90"):
        compiled = kernels.fp8_product[(1,)](a.to(a_dtype), (64 * b).to(torch.float8_e4m3fn), out, 128)
    assert bool(re.search(r"e4m3\.e4m3 \{[^}]*\}, \{", compiled.asm["ptx"])) == (a_dtype == torch.float16)
    assert_bit_exact(out / 64, reference.gemm(x, w, summation="hopper", compute="fp8"))


def test_desktop_blackwell_transposes_and_multiplies_fp8(rng):
    a, b, out = torch.from_numpy(rng.integers(-4, 5, (3, 64, 64))).to(torch.float8_e4m3fn)
    with emulate("sm_120"):
        compiled = kernels.fp8_transposed[(1,)](
            *(TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b, out))
        )
    assert set(re.findall(r"(\w+matrix)\S+trans\S+\.b8", compiled.asm["ptx"])) == {"ldmatrix", "stmatrix"}
    assert torch.equal(out.float(), (b.float().T @ a.float()).to(out.dtype).float())


def test_fp8_products_recorded_on_an_h100(golden):
    a, b, d = (np.load(golden / "hardware/h100_dot_e4m3.npz")[key] for key in "abd")
    out = torch.empty(64, 64)
    for start in (*range(0, len(d) - 64, 64), len(d) - 64):
        sides = (torch.from_numpy(side[start : start + 64]).view(torch.float8_e4m3fn) for side in (a, b))
        with emulate("sm_90"):
            kernels.fp8_product[(1,)](*sides, out, 32)
        assert np.array_equal(out.diagonal().numpy().view(np.uint32), d[start : start + 64])


@pytest.mark.parametrize("card", cases([("sm_80",), ("sm_100",)], ADDERS))
def test_softmax(rng, card):
    x = rng.standard_normal((5, 781), np.float32)
    out = torch.empty(x.shape)
    with emulate(card):
        kernels.softmax[(5,)](torch.from_numpy(x), out, 781, BLOCK=1024)
    powers = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(out, powers / powers.sum(1, keepdims=True), rtol=2e-6)


def nvfp4_launch(rng):
    (_, *left), (_, *right) = quantized(rng, 128, 512, "nvfp4"), quantized(rng, 128, 512, "nvfp4")
    out = TensorDescriptor.from_tensor(torch.empty(128, 128), [128, 128])
    arguments = *descriptors(*left, 16), *descriptors(*right, 16), out, 512, 16
    return lambda: kernels.scaled_tma[1, 1](*arguments, BK=128)


def bf16_launch(rng):
    a, b, out = halves(rng, 208, 64).T, halves(rng, 48, 208), torch.empty(64, 48)
    return lambda: kernels.matmul[1, 1](a, b, out, 64, 48, 208, *a.stride(), *b.stride(), 64, 64, 64)


WAIT = r"mbarrier\.try_wait\S+ (\w+),[^;]*;"


@pytest.mark.parametrize(
    ("card", "make", "pattern", "replacement", "message"),
    [
        ("sm_100", nvfp4_launch, WAIT, r"mov.pred \1, 1;", "before its copy was awaited"),
        ("sm_100", nvfp4_launch, r"tcgen05\.wait::st\S+;", "", "awaited by tcgen05.wait::st"),
        ("sm_100", nvfp4_launch, r"bar\.sync\s+0;", "", "no barrier|uninitialised"),
        ("sm_100", nvfp4_launch, r"(expect_tx[^;]*, )\d+;", r"\g<1>32768;", "deadlock"),
        ("sm_100", nvfp4_launch, r"(tcgen05\.mma\S+ \[ \S+ \+) 0", r"\1 512", "outside an allocation"),
        ("sm_100", nvfp4_launch, r"@\S+ tcgen05\.dealloc[^;]*;", "", "leaked"),
        (
            "sm_100",
            nvfp4_launch,
            r"tcgen05\.commit\S+ ([^;]*);",
            r"mbarrier.arrive.shared.b64 _, \1;",
            "tcgen05",
        ),
        ("sm_120", nvfp4_launch, WAIT, r"mov.pred \1, 1;", "before its copy was awaited"),
        ("sm_90", bf16_launch, r"cp\.async\.wait_group\s+\d+;", "", "before its copy was awaited"),
        ("sm_90", bf16_launch, r"wgmma\.wait_group[^;]*;", "", "before its wgmma was awaited"),
        ("sm_90", bf16_launch, r"@%p\d+ (st\.global)", r"\1", "out of bounds"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_a_fault_planted_in_triton_s_ptx_is_an_error(
    monkeypatch, rng, card, make, pattern, replacement, message
):
    launch = make(rng)
    with emulate(card):
        texts = launch().asm
    faulty, count = re.subn(pattern, replacement, texts["ptx"])
    assert count
    monkeypatch.setitem(texts, "ptx", faulty)
    for seed in range(2):
        with emulate(card, seed=seed), pytest.raises(EmulationError, match=message):
            launch()


def test_triton_s_missing_fences_are_warnings_unless_strict(rng):
    launch = nvfp4_launch(rng)
    with emulate("sm_100"), pytest.warns(EmulationWarning) as caught:
        launch()
    messages = [str(warning.message) for warning in caught if warning.category is EmulationWarning]
    assert sum("fence::after_thread_sync" in message for message in messages) == 1
    assert all("triton_kernels.py:" in message for message in messages)
    with emulate("sm_100", strict=True), pytest.raises(EmulationError, match=r"with no .*fence"):
        launch()


def test_a_bad_address_names_the_user_s_line():
    with emulate("sm_80"), pytest.raises(EmulationError, match="out of bounds") as caught:
        kernels.softmax[(2,)](torch.ones(2, 781), torch.empty(781), 781, BLOCK=1024)
    file, line = re.search(r"from (.*):(\d+)\)", str(caught.value)).groups()
    assert Path(file).read_text().splitlines()[int(line) - 1].strip().startswith("tl.store(out + places")


def test_a_kernel_that_has_moved_is_quoted_from_its_new_file(tmp_path):
    """A notebook's cell has a new path after every restart, while Triton's cache on disk stays."""
    text = "import triton.language\n\n@triton.jit\ndef overrun(x):\n    triton.language.store(x + 4096, 1)\n"
    for name in ("first.py", "second.py"):
        path = tmp_path / name
        path.write_text(text)
        overrun = runpy.run_path(str(path))["overrun"]
        with emulate("sm_80"), pytest.raises(EmulationError) as caught:
            overrun[(1,)](torch.ones(1))
        assert str(caught.value).endswith(f"from {path}:5)\n    triton.language.store(x + 4096, 1)")
        path.unlink()


def test_an_autotuner_tries_each_configuration_and_remembers_nothing():
    tried = []
    configs = [
        triton.Config({"BLOCK": 1024}, num_warps=n, pre_hook=lambda _, n=n: tried.append(n)) for n in (4, 1)
    ]
    tuned, out = triton.autotune(configs, ["width"])(kernels.softmax), torch.empty(781)
    with emulate("sm_80"):
        tuned[(1,)](torch.ones(781), out, 781)
        tuned[(0,)](torch.ones(781), out, 781)
    assert tried == [4, 1, 4, 4] and not tuned.cache
    np.testing.assert_allclose(out, 1 / 781, rtol=1e-6)


def test_triton_is_left_as_it_was():
    before = triton.runtime.driver._active, triton.compiler.CompiledKernel.run
    with pytest.raises(KeyError), emulate("sm_100"):
        with emulate("sm_90"):
            assert triton.runtime.driver.active.get_current_target().arch == 90
        assert triton.runtime.driver.active.get_current_target().arch == 100
        raise KeyError
    assert (triton.runtime.driver._active, triton.compiler.CompiledKernel.run) == before


@pytest.mark.slow
def test_a_kernel_too_big_for_the_card_gets_triton_s_own_error(rng):
    a, out = halves(rng, 128, 256), torch.empty(128, 128)
    with emulate("sm_120"), pytest.raises(triton.OutOfResources, match="101376"):
        kernels.matmul[1, 1](a, a, out, 128, 128, 256, 256, 1, 256, 1, 128, 128, 128, num_stages=4)

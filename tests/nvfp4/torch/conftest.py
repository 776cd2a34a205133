import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    torch.manual_seed(0)
    return request.param


@pytest.fixture(
    params=[
        pytest.param(("cpu", "aot_eager"), id="cpu-aot_eager"),
        pytest.param(("cpu", "inductor"), id="cpu-inductor", marks=pytest.mark.slow),
        pytest.param(("cuda", "inductor"), id="cuda-inductor", marks=pytest.mark.gpu),
    ]
)
def compiler(request):
    """A device, and the backend to compile for it with."""
    torch = pytest.importorskip("torch")
    if request.param[0] == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param

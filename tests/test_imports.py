"""Checks what import-linter cannot say. Its contracts are in pyproject.toml, and `make lint` runs them."""

from graphlib import TopologicalSorter

import pytest

from nvfp4.cuda_kernels.runtime.compiler import HOST_ONLY, source_digest
from tests.support import ROOT

grimp = pytest.importorskip("grimp")


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("nvfp4", cache_dir=None)


def test_no_module_imports_itself_through_others(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "nvfp4.cuda_kernels.gemm.sm90" in imports
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_no_kernel_depends_on_a_file_that_the_cache_key_leaves_out(graph):
    assert all((ROOT / path).exists() for path in HOST_ONLY)
    left_out = tuple("nvfp4." + path.removesuffix(".py").rstrip("/").replace("/", ".") for path in HOST_ONLY)
    glue = "nvfp4.cuda_kernels.runtime.numba_glue"
    kernels = {m for m in graph.find_modules_that_directly_import(glue) if ".cuda_kernels." in m}
    kernels = {m for m in kernels if ".runtime." not in m}
    needed = kernels.union(*map(graph.find_upstream_modules, kernels))
    assert "nvfp4.cuda_kernels.host.tiles.base" in needed
    assert not [module for module in needed if module.startswith(left_out)]


@pytest.mark.parametrize(
    ("path", "recompiles"),
    [
        ("host/planner/costs.py", False),
        ("runtime/gpu.py", False),
        ("host/tiles/sm90.py", True),
        ("ptx/a.py", True),
    ],
)
def test_only_a_change_that_can_reach_a_kernel_changes_the_cache_key(tmp_path, path, recompiles):
    folder, digests = tmp_path / "cuda_kernels", []
    (folder / path).parent.mkdir(parents=True)
    for text in ("a = 1", "a = 2"):
        (folder / path).write_text(text)
        digests.append((source_digest([folder], HOST_ONLY), source_digest([folder])))
    (key, verdict_key), (new_key, new_verdict_key) = digests
    assert (key != new_key) == recompiles
    assert verdict_key != new_verdict_key

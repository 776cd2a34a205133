"""The committed notebooks run, and show what they print. `python -m tests.test_notebooks` refreshes them."""

import base64
import importlib.util
import io
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")
pytest.importorskip("matplotlib")

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
PICTURES = {"image/png", "image/svg+xml"}
README_PICTURE = ROOT / "docs/images/microblock.png"
MODEL, MODEL_VARIABLE = "HuggingFaceTB/SmolLM2-135M-Instruct", "NVFP4_TEST_MODEL"
NEEDS_TOOLCHAIN = "needs-cuda-extra"  # a cell's tag
QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "PYTHONWARNINGS": "ignore:IProgress not found",  # from tqdm, where there is no ipywidgets
}
REFRESH = "run `python -m tests.test_notebooks`, and check that the prose still holds"

every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def read(path):
    return nbformat.read(path, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def execute(path, skip_tag="skip-execution"):
    """A copy with fresh outputs, made by this Python and this checkout."""
    notebook = read(path)
    client = nbclient.NotebookClient(
        notebook,
        record_timing=False,
        coalesce_streams=True,
        store_widget_state=False,
        skip_cells_with_tag=skip_tag,
        resources={"metadata": {"path": FOLDER}},
    )
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = sys.executable
    environment = os.environ | QUIET | {"OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment.pop("MPLBACKEND", None)
    with tempfile.TemporaryDirectory() as sockets:
        if os.name == "posix":  # parallel tests could race for a TCP port
            client.km.transport, client.km.ip = "ipc", f"{sockets}/kernel"
        client.execute(cleanup_kc=True, env=environment)
    notebook.metadata.language_info = {"name": "python"}
    return notebook


def refresh(path):
    """Saves fresh outputs. With a palette, a picture takes a third of the bytes."""
    from PIL import Image  # matplotlib requires it

    notebook = execute(path)
    for data in (output.get("data", {}) for cell in code_cells(notebook) for output in cell.outputs):
        if "image/png" in data:
            image = Image.open(io.BytesIO(base64.b64decode(data["image/png"]))).convert("RGB")
            image.quantize(256, Image.Quantize.MAXCOVERAGE).save(file := io.BytesIO(), "png", optimize=True)
            data["image/png"] = base64.b64encode(file.getvalue()).decode()
    nbformat.write(notebook, path)


def text_of(output):
    return output.get("text") or output.data["text/plain"]


def shown(cell):
    """Each output's text. Pixels and sizes of pictures vary with matplotlib, so they are left out."""
    outputs = [out for out in cell.outputs if out.get("name") != "stderr"]  # such as a notice about fonts
    return [re.sub(r"<Figure size .*>", "<Figure>", text_of(output)) for output in outputs]


def fetch_model_or_skip():
    hub, errors = pytest.importorskip("huggingface_hub"), pytest.importorskip("huggingface_hub.errors")
    try:
        hub.hf_hub_download(MODEL, "model.safetensors")
    except errors.LocalEntryNotFoundError:
        pytest.skip(f"{MODEL} is neither cached nor within reach; set {MODEL_VARIABLE} to a folder")


def readme_picture():
    cells = [cell for path in NOTEBOOKS for cell in code_cells(read(path))]
    (cell,) = [cell for cell in cells if "readme-picture" in cell.metadata.get("tags", ())]
    return base64.b64decode(cell.outputs[0].data["image/png"])


def test_the_readme_s_picture_is_the_notebook_s():
    assert README_PICTURE.read_bytes() == readme_picture(), REFRESH


def test_the_index_lists_every_notebook():
    listed = re.findall(r"\]\((\w+\.ipynb)\)", (FOLDER / "README.md").read_text())
    assert listed and listed == [path.name for path in NOTEBOOKS]


@every_notebook
def test_it_is_committed_with_clean_outputs_and_a_picture(path):
    notebook = read(path)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), REFRESH
    assert all(cell.outputs for cell in cells), REFRESH
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [out for out in outputs if out.output_type == "error" or out.get("name") == "stderr"]
    assert any(PICTURES & set(output.get("data", ())) for output in outputs)
    for text in map(text_of, outputs):
        assert not re.search(r"(?<![\w.])/\w+/|://| at 0x[0-9a-f]{8}", text), "a path, a host or an address"
    assert path.stat().st_size < 600_000


@every_notebook
def test_its_links_lead_somewhere(path):
    prose = "\n".join(cell.source for cell in read(path).cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\((?!https:)([^)#]+)", prose)
    assert links and not [link for link in links if not (FOLDER / link).exists()]


def runs_a_model(path):
    """Such a notebook takes minutes, and its figures depend on the CPU's bfloat16 arithmetic."""
    return any("nvfp4.torch" in cell.source for cell in code_cells(read(path)))


@pytest.mark.parametrize(
    "path", [pytest.param(p, id=p.stem, marks=[pytest.mark.slow] * runs_a_model(p)) for p in NOTEBOOKS]
)
@pytest.mark.lengthy
def test_it_runs_and_its_outputs_are_current(path):
    if runs_a_model(path):
        pytest.importorskip("transformers")
    committed = code_cells(read(path))
    reads_model, other_model = (
        any(MODEL_VARIABLE in c.source for c in committed),
        MODEL_VARIABLE in os.environ,
    )
    if reads_model and not other_model:
        fetch_model_or_skip()
    for module in {"torch", "triton"} & set(re.findall(r"import (\w+)", committed[0].source)):
        pytest.importorskip(module)
    fresh = execute(path) if importlib.util.find_spec("numba_cuda") else execute(path, NEEDS_TOOLCHAIN)
    for old, new in zip(committed, code_cells(fresh), strict=True):
        if (reads_model and other_model) or runs_a_model(path):  # its numbers may differ
            assert len(shown(new)) == len(shown(old))
        else:
            assert shown(new) == shown(old), f"cell {old.execution_count} is stale: {REFRESH}"


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        refresh(path)
    README_PICTURE.write_bytes(readme_picture())

"""The docs' examples run, their links and paths lead somewhere, and the API page is current.

A `python` fence is run, and a `py` fence is not. A page's examples share one namespace.
"""

import importlib.util
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from docs import make_api
from nvfp4.cli import main
from tests.nvfp4.checkpoints import builders
from tests.support import ROOT, needs_toolchain


def pages(*patterns):
    return [path.relative_to(ROOT).as_posix() for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def fences(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def convert_a_small_model():
    rng = np.random.default_rng(0)
    tensors = {f"{builders.MLP}.{name}.weight": builders.floats(rng, 32, 32) for name in builders.SHAPES}
    assert main(["convert", str(builders.save(Path("source"), tensors)), "smollm2-nvfp4"]) == 0


def check_the_checkpoint_s_result(names, capsys):
    assert names["y"].shape == (4, 32) and np.isfinite(names["y"]).all()


def check_the_example_kernel(names, capsys):
    assert names["report"].cause == "k_tail_dropped"
    assert len(names["cases"]) > 20
    for case in names["cases"]:
        names["test_my_kernel"](case)


def check_the_emulator_s_reports(names, capsys):
    address, quoted, race = capsys.readouterr().out.splitlines()
    assert re.search(r"^out of bounds.* from .*page\.py:13\)", address)
    assert quoted == "    tl.store(places, 2 * tl.load(places))"
    assert re.search(r"shared byte.* from .*decode\.cu:\d+\)", race)


def check_the_layout_commands(names, capsys):
    """The commands read the dumps that the page's Python wrote, and must print what the page shows."""
    commands = "".join(fences("docs/layouts.md", "console")).replace("\\\n", "").split("$ nvfp4 ")[1:]
    assert len(commands) >= 5
    for command, _, shown in (text.partition("\n") for text in commands):
        capsys.readouterr()
        assert main(shlex.split(command)) == (1 if shown.startswith("FAILED") else 0)
        assert not shown or capsys.readouterr().out == shown
    assert {path.name for path in Path().glob("*.*g")} == {"lane14.png", "swizzle.svg"}


WITH_EXAMPLES = [page for page in pages("README.md", "docs/*.md") if fences(page, "python")]
MARKS = {
    # The conformance suite gives NumPy rows of Inf.
    "docs/checking.md": pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning"),
    "docs/emulator.md": [needs_toolchain, needs("triton"), needs("torch")],
    "docs/layouts.md": needs("matplotlib"),
    "docs/torch.md": needs("transformers"),
    "docs/training.md": needs("peft"),
}
BEFORE = {"docs/checkpoints.md": convert_a_small_model}
AFTER = {
    "docs/checking.md": check_the_example_kernel,
    "docs/checkpoints.md": check_the_checkpoint_s_result,
    "docs/emulator.md": check_the_emulator_s_reports,
    "docs/layouts.md": check_the_layout_commands,
}


def test_the_guides_have_examples():
    guides = [f"docs/{name}.md" for name in ("arithmetic", "blocks", "exchange", "formats", "usage")]
    assert set(WITH_EXAMPLES) >= {"README.md", *guides, *MARKS, *BEFORE, *AFTER}


@pytest.mark.parametrize("page", [pytest.param(page, marks=MARKS.get(page, ())) for page in WITH_EXAMPLES])
@pytest.mark.lengthy
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if page in BEFORE:
        BEFORE[page]()
    # `torch.compile` needs the examples to be a real module with a source file.
    source = tmp_path / "page.py"
    source.write_text("\n".join(fences(page, "python")), encoding="utf-8")
    spec = importlib.util.spec_from_file_location("page", source)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "page", module)
    spec.loader.exec_module(module)
    if page in AFTER:
        AFTER[page](vars(module), capsys)


every_page = pytest.mark.parametrize("page", pages("*.md", "docs/*.md", "notebooks/*.md"))


def anchors(page):
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = (ROOT / page).parent / file if file else ROOT / page
    return target.exists() and (not anchor or anchor in anchors(target))


@every_page
def test_relative_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!\w+:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert not [link for link in links if not leads_somewhere(page, link)]


FOLDERS = (
    "benchmarks/",
    "cuda_kernels/",
    "docs/",
    "examples/",
    "notebooks/",
    "nvfp4/",
    "reference/",
    "tests/",
)
NOT_OURS = {"reference.py"}  # This is an example of a file that a user might have.


def exists(path):
    """A path may start at the root, or be the end of a longer one, as `sm90.py` is."""
    return (ROOT / path).exists() or any(any((ROOT / folder).rglob(path)) for folder in FOLDERS)


@every_page
def test_the_source_paths_that_it_names_exist(page):
    spans = [span for span in re.findall(r"`([^`]*)`", prose(page)) if re.fullmatch(r"\w[\w./-]*", span)]
    paths = {span for span in spans if span.startswith(FOLDERS) or span.endswith(".py")}
    modules = re.findall(r"python -m ((?:benchmarks|docs|tests)(?:\.[a-z]\w*)+)", read(page))
    paths |= {module.replace(".", "/") + ".py" for module in modules}
    assert not [path for path in sorted(paths - NOT_OURS) if not exists(path)]


def test_the_api_page_is_current():
    pytest.importorskip("torch")
    assert read("docs/api.md") == make_api.page(), f"docs/api.md is stale: run `{make_api.COMMAND}`"


@pytest.mark.parametrize(
    ("docstring", "sentence"),
    [
        (None, ""),
        ("Wraps\n    a line. Stops here.", "Wraps a line."),
        ("Takes [..., K] or `a. b`, as .png. Stops here.", "Takes [..., K] or `a. b`, as .png."),
        ("Has no full stop\n\n    Args: none.", "Has no full stop"),
    ],
)
def test_the_api_page_takes_a_docstring_s_first_sentence(docstring, sentence):
    assert make_api.first_sentence(docstring) == sentence

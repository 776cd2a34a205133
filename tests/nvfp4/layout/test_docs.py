import re

import pytest

from tests.support import ROOT


def test_the_examples_in_the_manual_run(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/layouts.md").read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})

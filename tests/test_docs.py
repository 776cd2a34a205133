import re

import pytest

from tests.support import ROOT


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # the suite gives NumPy rows of Inf
def test_the_examples_in_the_docs_run():
    examples, names = re.findall(r"```python\n(.*?)```", (ROOT / "docs/checking.md").read_text(), re.S), {}
    for example in examples:
        exec(example, names)
    assert names["report"].cause == "k_tail_dropped"
    assert len(names["cases"]) > 20
    for case in names["cases"]:
        names["test_my_kernel"](case)

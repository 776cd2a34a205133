import re

from tests.support import ROOT


def test_the_examples_in_the_docs_run():
    examples, names = re.findall(r"```python\n(.*?)```", (ROOT / "docs/checking.md").read_text(), re.S), {}
    for example in examples:
        exec(example, names)
    assert names["report"].cause == "k_tail_dropped"

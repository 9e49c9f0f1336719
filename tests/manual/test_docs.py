"""The README and the manual: their code runs, and they name everything."""

import ast
import inspect
import math
import re
from pathlib import Path

import pytest

import jaxapply as ja

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
# A block of text straight after a block of code is what that code prints.
CODE_AND_OUTPUT = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.parametrize("name", sorted(x for x in PAGES if "```python" in PAGES[x]))
@pytest.mark.slow
def test_code_runs(name, capsys):
    for module in re.findall(r"^import (tensorflow|keras)\b", PAGES[name], re.MULTILINE):
        pytest.importorskip(module)
    namespace = {"__name__": name}
    for code, output in CODE_AND_OUTPUT.findall(PAGES[name]):
        exec(compile(code, name, "exec"), namespace)
        printed = capsys.readouterr().out
        if output:
            assert printed == output


def test_reference_has_every_public_name():
    assert sorted(re.findall(r"::: jaxapply\.(\w+)", PAGES["reference.md"])) == sorted(ja.__all__)
    assert {name for name in vars(ja) if not name.startswith("_")} == set(ja.__all__)


def test_every_raw_op_is_mapped():
    assert set(ja.raw_ops.__all__) <= set(re.findall(r"`(\w+)`", PAGES["tensorflow.md"]))


def test_stated_defaults_are_the_real_ones():
    calls = re.findall(r"`(\w+\(learning_rate[^`]*\))`", PAGES["optimizers.md"])
    assert len(calls) == 13  # `keras_momentum` shares its line with `momentum`.
    for call in calls:
        stated = ast.parse(call, mode="eval").body
        parameters = inspect.signature(getattr(ja, stated.func.id)).parameters
        for keyword in stated.keywords:
            value = eval(ast.unparse(keyword.value), {"math": math})
            assert parameters[keyword.arg].default == value, call

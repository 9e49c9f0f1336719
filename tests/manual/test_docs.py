"""The README and the manual: their code prints what they show, and they name everything."""

import ast
import contextlib
import inspect
import io
import math
import os
import re
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

import pytest

import jaxapply as ja

ROOT = Path(__file__).parents[2]
FILES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]
PAGES = {file.name: file.read_text("utf-8") for file in FILES}
WITH_KERAS = sorted(name for name, page in PAGES.items() if "\nimport keras\n" in page)
WITHOUT_KERAS = sorted(x for x in PAGES if "```python" in PAGES[x] and x not in WITH_KERAS)
# A block of text straight after a block of code is what that code prints.
CODE_AND_OUTPUT = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


def print_warning(message, category, *_):
    print(f"{category.__name__}: {message}")


def output_of(code, namespace, may_warn):
    """What a block prints, as the file `example.py`. A warning is printed too, or is an error."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("always" if may_warn else "error", UserWarning)
        warnings.showwarning = print_warning
        exec(compile(code, "example.py", "exec"), namespace)
    return printed.getvalue()


def check_page(name):
    """Runs the blocks of a page in order. The page may wrap a long line of their output."""
    namespace = {"__name__": name}
    for code, shown in CODE_AND_OUTPUT.findall(PAGES[name]):
        printed = output_of(code, namespace, may_warn="UserWarning" in shown)
        if shown:
            assert printed.split() == shown.split(), f"{name} shows\n{shown}but prints\n{printed}"


@pytest.mark.parametrize("name", WITHOUT_KERAS)
@pytest.mark.slow
def test_code_runs(name):
    check_page(name)


@pytest.mark.skipif(not find_spec("keras"), reason="needs Keras")
@pytest.mark.slow
def test_keras_code_runs():
    """In another process, since this one may have Keras on TensorFlow."""
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, __file__, *WITH_KERAS], env=environment, check=True)


def test_every_output_follows_its_code():
    unchecked = [x for x in PAGES if "```text" in CODE_AND_OUTPUT.sub("", PAGES[x])]
    assert unchecked == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/([\w-]+\.md)\)", PAGES["README.md"], re.MULTILINE))
    assert listed == set(PAGES) - {"README.md", "CHANGELOG.md", "index.md"}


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


if __name__ == "__main__":
    for page_name in sys.argv[1:]:
        check_page(page_name)

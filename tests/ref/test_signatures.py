"""What editors and type checkers see. As a script, this renews `jaxapply/raw_ops.pyi`.

python tests/ref/test_signatures.py
"""

import inspect
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from jax import Array

from jaxapply import Ref, raw_ops

ROOT = Path(__file__).parents[2]
STUB = ROOT / "jaxapply/raw_ops.pyi"
HEADER = """\
# Written by tests/ref/test_signatures.py, from the ops in raw_ops.py.
# fmt: off
from typing import TypeAlias

from jax import Array

from ._core.types import Scalar, Value
from ._ref import Ref

_Scalar: TypeAlias = Scalar | Ref
_Tensor: TypeAlias = Value | Ref

"""
TYPES = dict.fromkeys(["grad", "delta", "indices", "value", "updates"], "_Tensor") | {
    "limit": "int",
    "T": "object",
    "name": "str | None",
}


def declaration(name):
    op = getattr(raw_ops, name)
    signature, arguments = inspect.signature(op), []
    for x in signature.parameters.values():
        usual = "_Scalar" if x.default is x.empty else type(x.default).__name__
        kind = TYPES.get(x.name, usual) if x.annotation is x.empty else x.annotation
        default = "" if x.default is x.empty else f" = {x.default!r}"
        arguments.append(f"{x.name}: {getattr(kind, '__name__', kind)}{default}".replace(" ", "~"))
    result = {Ref: "Ref", Array: "Array", None: "None"}[signature.return_annotation]
    line = f"def {name}(*, {', '.join(arguments)})~->~{result}:~..."
    return textwrap.fill(line, 100, subsequent_indent="    ").replace("~", " ") + "\n"


def stub():
    names = textwrap.fill(f"__all__ = {raw_ops.__all__}", 100, subsequent_indent="    ")
    return HEADER + "".join(map(declaration, raw_ops.__all__)) + f"\n{names}\n"


def test_the_stub_is_in_step_with_the_ops():
    assert STUB.read_text() == stub(), f"Run `python {__file__}`."


def test_the_module_lists_only_its_ops():
    assert dir(raw_ops) == raw_ops.__all__


def test_a_users_script_runs_and_type_checks():
    """Each wrong call in the script has a `type: ignore`, and an unused one is an error."""
    script = Path(__file__).with_name("user_script.py")
    exec(compile(script.read_text(), script, "exec"), {})
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--warn-unused-ignores", script]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


if __name__ == "__main__":
    STUB.write_text(stub())

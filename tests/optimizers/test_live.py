"""The same tables against the TensorFlow that is installed, at every step and on other shapes."""

import inspect
import re

import cases
import jax
import numpy as np
import optimizers
import pytest
from recorded import recorded

import jaxapply as ja

tf = pytest.importorskip("tensorflow")
import witness  # noqa: E402

pytestmark = pytest.mark.tensorflow
each = pytest.mark.parametrize


@each("case, dtype", [(case, x) for case in cases.ALL for x in cases.dtypes(case)], ids=str)
def test_op_at_every_step(case, dtype):
    theirs = witness.op_history(case, dtype)
    cases.assert_close(recorded()[f"{case}/{dtype}"], theirs[[0, -1]])
    with jax.enable_x64(dtype in ("float64", "complex128", "int64", "uint64")):
        cases.assert_close(cases.run(case, dtype, case.step), theirs)


@each("shape", [(9,), (6, 3, 2)])
@each("case", [x for x in cases.plain(cases.ALL) if x not in cases.DENSE], ids=str)
def test_other_ranks(case, shape):
    shape = (*shape, 3) if "Nd" in case.name else shape
    cases.assert_close(
        cases.run(case, "float32", case.step, shape), witness.op_history(case, "float32", shape)
    )


@each("optimizer", optimizers.WITNESSED, ids=str)
def test_recorded_optimizer_is_current(optimizer):
    np.testing.assert_allclose(recorded()[str(optimizer)], witness.trained(optimizer), rtol=1e-4)


def test_raw_ops_has_every_name():
    family = (
        r"(Resource)?((Sparse)?Apply.*|CountUpTo|Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update))"
        r"|Assign(Add|Sub)?(VariableOp)?"
    )
    assert ja.raw_ops.__all__ == [name for name in dir(tf.raw_ops) if re.fullmatch(family, name)]
    assert len(ja.raw_ops.__all__) == 89


@each("name", ja.raw_ops.__all__)
def test_keywords_and_defaults(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (ja.raw_ops, tf.raw_ops)
    )
    assert ours == theirs


def test_ref_is_made_as_a_variable_is():
    ours, theirs = (make([1, 2], dtype=tf.float16, name="w") for make in (ja.Ref, tf.Variable))
    np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)

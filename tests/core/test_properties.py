"""Laws that hold for any ids and values. Shapes are few, since each new one compiles."""

import cases
import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxapply as ja
from jaxapply._core.repeats import by_hashing, by_sorting

quick = settings(derandomize=True, database=None, deadline=None, max_examples=15)
sparse_ops = pytest.mark.parametrize("case", cases.plain(cases.SPARSE), ids=str)
ROWS = range(cases.SHAPE[0])
any_ids = st.lists(st.sampled_from(ROWS), min_size=4, max_size=4)
gradients = st.integers(0, 2**31).map(lambda x: cases.draw(np.random.RandomState(x), (4, 3), "f"))


def dense_steps(case, steps):
    """The state after the dense op has run on one row for each `(row, grad)`."""
    dense, state = cases.pure_op(case.name.replace("Sparse", "")), case.state()
    gradient = "delta" if "GradientDescent" in case.name else "grad"
    for row, grad in steps:
        new = dense(**{k: x[row] for k, x in state.items()}, **{gradient: grad}, **case.settings)
        for table, x in zip(state.values(), jax.tree.leaves(new), strict=True):
            table[row] = x
    return state


def check(case, ids, grad, steps, duplicates):
    new = case.step(case.state(), {"indices": ids, "grad": grad}, duplicates=duplicates)
    chex.assert_trees_all_close(new, dense_steps(case, steps), rtol=1e-5, atol=1e-6)
    others = np.setdiff1d(ROWS, ids)
    for name, old in case.state().items():
        assert np.asarray(new[name])[others].tobytes() == old[others].tobytes()


@pytest.mark.thorough
@sparse_ops
@quick
@given(st.permutations(ROWS), gradients)
def test_distinct_ids_equal_the_dense_op(case, ids, grad):
    check(case, ids[:4], grad, zip(ids[:4], grad, strict=True), "sequential")


@sparse_ops
@quick
@given(any_ids, gradients)
def test_sequential_duplicates_equal_a_loop(case, ids, grad):
    check(case, ids, grad, zip(ids, grad, strict=True), "sequential")


@pytest.mark.thorough
@sparse_ops
@quick
@given(any_ids, gradients)
def test_summed_duplicates_equal_one_step_on_the_sum(case, ids, grad):
    check(case, ids, grad, [(row, grad[np.equal(ids, row)].sum(0)) for row in set(ids)], "sum")


@pytest.mark.thorough
@pytest.mark.parametrize("case", cases.plain(cases.ALL), ids=str)
@quick
@given(st.data())
def test_refused_call_changes_no_ref(case, data):
    refs = case.raw_keywords(ja.raw_ops, {k: ja.Ref(x) for k, x in case.state().items()})
    arguments = refs | case.operands() | case.settings
    name = data.draw(st.sampled_from(list(arguments)))
    faults = [None, "text", np.ones((7, 7)), ja.Ref(np.ones(7, bool))]
    if name == "indices":  # TensorFlow would have written the rows before the bad one.
        faults.append(np.concatenate([arguments[name][:-1], arguments[name][-1:] + 99]))
    with pytest.raises((TypeError, ValueError), match=f"^{case.name}: "):
        getattr(ja.raw_ops, case.name)(**arguments | {name: data.draw(st.sampled_from(faults))})
    chex.assert_trees_all_equal([x.numpy() for x in refs.values()], list(case.state().values()))


@pytest.mark.parametrize("find", [jax.jit(by_hashing), jax.jit(by_sorting)], ids=["cpu", "other"])
@pytest.mark.parametrize("depth", [1, 2])
@quick
@given(st.integers(0, 2**31), st.integers(1, 500), st.sampled_from([1, 2**10, 2**22]))
def test_each_back_end_finds_the_last_of_equal_ids(find, depth, seed, distinct, stride):
    ids = np.random.RandomState(seed).randint(0, distinct, (300, depth), np.int32) * stride - 1
    last = {tuple(x): position for position, x in enumerate(ids.tolist())}
    assert find(tuple(ids.T)).tolist() == [last[tuple(x)] for x in ids.tolist()]

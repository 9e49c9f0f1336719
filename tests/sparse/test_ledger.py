"""What a ledger records, how rows catch up by it, and the sweep, against pencil."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxapply._jaxpr import new_var
from jaxapply._sparse.ledger import formulas as f
from jaxapply._sparse.ledger.basis import basis_of, recurrence_of
from jaxapply._sparse.ledger.catching_up import caught_up
from jaxapply._sparse.ledger.classes import RowClasses
from jaxapply._sparse.ledger.coefficients import Coefficient, evaluator
from jaxapply._sparse.ledger.entries import LENGTH, Ledger, new_ledger
from jaxapply._sparse.ledger.recording import recorded
from jaxapply._sparse.ledger.sweep import Stamped, swept
from jaxapply._sparse.selection import RowSelection

each = pytest.mark.parametrize
W, M, V, U = (new_var(jax.core.ShapedArray((4,), np.float32)) for _ in range(4))
RATE = new_var(jax.core.ShapedArray((), np.float32))
w, m, v, u = map(f.stored, (W, M, V, U))
rate = f.uniform(Coefficient(0, RATE))


def number(x):
    return f.uniform(Coefficient(x))


def times(x, formula):
    return f.multiply(number(x), formula)


def descent(direction):
    return f.subtract(w, f.multiply(rate, direction))


def over_a_root(under, eps=0):
    return f.divide(m, f.add(f.sqrt(under), number(eps)))


DECAY = {W: descent(w)}
MOMENTUM = {W: descent(m), M: times(0.5, m)}
ADAM = {W: descent(over_a_root(v)), M: times(0.5, m), V: times(0.25, v)}
PEAK = f.maximum(u, times(0.25, v))
AMSGRAD = ADAM | {W: descent(over_a_root(PEAK)), U: PEAK}


class Run:
    """A ledger of idle steps, in which each array gets its formula among the `successors`."""

    def __init__(self, successors, *arrays, steps=None, dtype=jnp.float32):
        self.recurrence = recurrence_of(successors)
        self.basis, self.arrays = (
            basis_of(self.recurrence, RowClasses.by([], len(arrays[0]))),
            [jnp.array(x, dtype) for x in arrays],
        )
        self.ledger = new_ledger(self.basis, self.arrays, steps)

    def record(self, *rates):
        """Enters a step for each rate, and says for each whether a sweep was due before it."""
        dues = []
        for x in rates:
            evaluate = evaluator({RATE: x}.get, jnp.float32)
            history, due = recorded(self.basis, self.ledger.history, self.recurrence, evaluate)
            self.ledger = Ledger(self.ledger.stamps, *history)
            dues.append(bool(due))
        return dues

    def stamp(self, *stamps):
        self.ledger = self.ledger._replace(stamps=jnp.int32(stamps))

    def up_to_date(self, ids=None):
        ids = jnp.arange(len(self.arrays[0])) if ids is None else jnp.int32(ids)
        selection = RowSelection(jax.typeof(self.arrays[0]), ids)
        return np.array(caught_up(self.basis, self.arrays, self.ledger, selection))

    def sweep(self, due=True):
        table = Stamped(self.basis, self.arrays, self.ledger.stamps, None)
        (table,) = swept([table], self.ledger.history, jnp.array(due), "cpu")
        return table.arrays, table.stamps


def test_each_row_takes_the_steps_since_its_stamp():
    run = Run(MOMENTUM, [100] * 4, [8] * 4)
    assert run.record(1, 3, 5) == [False] * 3 and run.ledger.age == 3
    run.stamp(0, 1, 2, 3)
    weights = [100 - 8 - 3 * 4 - 5 * 2, 100 - 3 * 8 - 5 * 4, 100 - 5 * 8, 100]
    assert_array_equal(run.up_to_date(), [weights, [1, 2, 4, 8]])
    assert_array_equal(run.up_to_date([2, -1, 0]), [[60, 0, 70], [4, 0, 1]])


CASES = {
    "decay": (DECAY, [8], [0.5, 0.75], [1]),
    "a constant": ({W: f.add(times(0.5, w), rate)}, [8], [2, 1], [4]),
    "a sign": (MOMENTUM | {W: descent(f.sign(m))}, [8, -4], [1, 2], [11, -1]),
    "a sign that flips": ({W: descent(f.sign(m)), M: times(-0.5, m)}, [8, 4], [1, 3], [10, 1]),
    "a swap": ({W: f.multiply(rate, m), M: w}, [1, 10], [2, 3, 5], [100, 3]),
    "a quotient": (ADAM, [8, 12, 16], [1, 2], [8 - 3 - 6, 3, 1]),
    "a quotient of zeros": (ADAM, [8, 0, 0], [1, 2], [8, 0, 0]),
    "a rate that starts at zero": (ADAM, [8, 12, 16], [0, 2], [8 - 6, 3, 1]),
    "a maximum that holds": (AMSGRAD, [8, 12, 16, 9], [1, 2], [8 - 4 - 4, 3, 1, 9]),
    "a maximum that rises": (AMSGRAD, [8, 12, 16, 1], [1, 2], [8 - 6 - 6, 3, 1, 4]),
    "a weight that is banned": (DECAY, [-np.inf], [0.5, 1], [-np.inf]),
}


@pytest.mark.thorough
@each("name", CASES)
def test_one_row_catches_up(name):
    successors, start, rates, expected = CASES[name]
    run = Run(successors, *np.float32(start)[:, None])
    assert not any(run.record(*rates))
    assert_allclose(run.up_to_date()[:, 0], expected, 1e-6, 1e-6)


def test_eps_weighs_differently_in_each_row():
    """The roots go from 0, 1 and 100 to 0, 0.9 and 90."""
    successors = {W: descent(over_a_root(v, eps=1)), M: m, V: times(0.81, v)}
    run = Run(successors, [0] * 3, [1] * 3, [0, 1, 100**2])
    assert not any(run.record(1, 1))
    assert_allclose(run.up_to_date()[0], [-2, -1 / 2 - 1 / 1.9, -1 / 101 - 1 / 91], 1e-5)


def test_a_decay_too_small_for_one_step_adds_up():
    """In float32, `1 - 2**-27` is 1."""
    run = Run(DECAY, [1])
    run.record(*[2**-27] * 64)
    assert run.up_to_date().item() == 1 - 2**-21


def test_a_full_ledger_starts_again_with_the_new_step():
    assert len(Run(DECAY, [8]).ledger.vectors[0]) == LENGTH
    run = Run(DECAY, [8], steps=2)
    assert run.record(0.5, 0.5, 0.75) == [False, False, True]
    assert run.ledger.age == 1 and run.up_to_date().item() == 2


def test_a_sweep_is_due_before_a_share_could_overflow():
    """Each step multiplies by 2**15, and a share may reach 2**40."""
    assert Run(DECAY, [1]).record(*[1 - 2**15] * 5) == [False, False, True, False, True]


def test_a_sweep_is_due_when_a_root_falls_too_fast_beside_eps():
    successors = {W: descent(over_a_root(v, eps=1)), M: m, V: times(1e-4, v)}
    assert Run(successors, [0], [1], [1]).record(1, 1) == [False, True]


NO_LEDGER = {
    "an unknown formula": {W: None},
    "an array outside the group": {W: descent(m)},
    "a root that divides nothing": {W: descent(f.sqrt(v)), V: v},
    "two quotients": ADAM | {W: descent(f.add(over_a_root(v), over_a_root(v, eps=1)))},
    "a quotient of a slot that is fed": ADAM | {M: f.add(m, w)},
    "a sign of a slot that drifts": {W: descent(f.sign(m)), M: f.add(m, number(1))},
    "a maximum under no root": {U: PEAK, V: v},
}


@each("name", NO_LEDGER)
def test_steps_that_keep_to_no_basis(name):
    recurrence = recurrence_of(NO_LEDGER[name])
    assert recurrence is None or basis_of(recurrence, RowClasses.by([], 1)) is None


def behind(height):
    """Rows of momentum whose stamps go 0, 1, 2, 3, of which the last is past the ledger's end."""
    run = Run(MOMENTUM, [100] * height, [8] * height)
    run.record(1, 3)
    run.stamp(*np.arange(height) % 4)
    return run


@each("height", [4, 203], ids=["few rows", "a last block that is not full"])
def test_a_sweep_brings_every_row_up_to_date(height):
    (weights, momenta), stamps = behind(height).sweep()
    assert_array_equal(weights, np.resize([100 - 8 - 3 * 4, 100 - 3 * 8, 100, 100], height))
    assert_array_equal(momenta, np.resize([2, 4, 8, 8], height))
    assert_array_equal(stamps, np.resize([0, 0, 0, 1], height))


def test_a_sweep_that_is_not_due_changes_nothing():
    (weights, momenta), stamps = behind(4).sweep(due=False)
    assert_array_equal([weights, momenta, stamps], [[100] * 4, [8] * 4, [0, 1, 2, 3]])


def test_a_sweep_in_float16_rounds_a_weight_to_zero_but_not_a_divisor():
    least = np.finfo(np.float16).smallest_subnormal
    successors = {W: f.add(times(0.25, w), over_a_root(v)), M: times(0.25, m), V: times(0.25, v)}
    run = Run(successors, [least, 0], [0, 0], [least, 0], dtype=jnp.float16)
    run.record(1)
    (weights, _, squares), _ = run.sweep()
    assert_array_equal([weights, squares], [[0, 0], [least, 0]])

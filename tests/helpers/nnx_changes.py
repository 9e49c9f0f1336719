"""Ways in which a function can change NNX objects in place, none of which may be lost."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def import_nnx():
    """NNX imports JAX's private names, so a new JAX can break it until Flax's next release."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@cache
def _holder(nnx):
    class Holder(nnx.Module):
        def __init__(self, shared):
            self.shared, self.own = shared, nnx.Param(jnp.ones(2))
            self.cache = nnx.Cache({"n": jnp.int32(0)})
            self.history = nnx.Cache([jnp.int32(0)])
            self.by_name = nnx.data({"n": jnp.int32(0), "inner": {"n": jnp.int32(5)}})
            self.in_order = nnx.data([jnp.int32(0), jnp.int32(7)])
            self.layers = nnx.List([nnx.Dropout(0.5)])
            self.array, self.number, self.mode = jnp.zeros(2), nnx.data(1), "a"

    return Holder


def _two_modules(nnx):
    shared = nnx.Param(jnp.zeros(2))
    return _holder(nnx)(shared), _holder(nnx)(shared)


def entry_of_a_variable(nnx, a, b):
    a.cache["n"] += 1


def item_of_a_variable(nnx, a, b):
    a.history[0] += 1


def new_entry_of_a_variable(nnx, a, b):
    a.cache[f"n{len(a.cache)}"] = a.cache["n"]


def entry_of_a_dict(nnx, a, b):
    a.by_name["n"] += 1


def entry_of_an_inner_dict(nnx, a, b):
    a.by_name["inner"]["n"] += 1


def dropped_entry(nnx, a, b):
    a.by_name.pop("inner", None)


def item_of_a_list(nnx, a, b):
    a.in_order[0] += 1


def longer_list(nnx, a, b):
    a.in_order.append(a.in_order[-1])


def reordered_list(nnx, a, b):
    a.in_order.insert(0, a.in_order.pop())


def new_layer(nnx, a, b):
    a.layers.append(nnx.Dropout(0.1))


def plain_array_and_number(nnx, a, b):
    a.array += 1
    b.number += 1


def static_attribute(nnx, a, b):
    a.mode += "b"
    b.eval()


def metadata(nnx, a, b):
    a.own.set_metadata(frozen=True)


def new_and_deleted_attributes(nnx, a, b):
    a.seen = nnx.Intermediate(a.array + 1)
    if hasattr(b, "own"):
        del b.own


def shared_variable(nnx, a, b):
    b.shared[...] += 1


def tied(nnx, a, b):
    a.own = b.own


def untied(nnx, a, b):
    a.shared = nnx.Param(a.shared[...])


CHANGES = [
    *(entry_of_a_variable, item_of_a_variable, new_entry_of_a_variable),
    *(entry_of_a_dict, entry_of_an_inner_dict, dropped_entry),
    *(item_of_a_list, longer_list, reordered_list, new_layer),
    *(plain_array_and_number, static_attribute, metadata, new_and_deleted_attributes),
    *(shared_variable, tied, untied),
]
each_change = pytest.mark.parametrize("change", CHANGES, ids=lambda x: x.__name__)


def assert_no_change_is_lost(wrap, change):
    """Three calls of the wrapped function leave what three calls of the function itself leave."""
    nnx = import_nnx()
    actual = _two_modules(nnx)
    expected, untouched = _two_modules(nnx), _two_modules(nnx)
    wrapped = wrap(lambda a, b: change(nnx, a, b))
    for _ in range(3):
        wrapped(*actual)
        change(nnx, *expected)

    def contents(modules):
        leaves, structure = jax.tree.flatten(nnx.split(modules))
        return [np.asarray(x).tolist() for x in leaves], structure

    assert contents(actual) == contents(expected) != contents(untouched)

"""What can keep a table from running on rows, each with what to say about it and its remedy."""

from dataclasses import dataclass
from enum import Enum

from .._jaxpr import Equation, Var

_PARTITION = "give the table another optimizer with `optax.partition`"
_KERAS_OPTIMIZER = "train with another optimizer, such as `Adam`, `AdamW` or `Adagrad`"


class Cause(Enum):
    """Why a table costs a pass.

    Attributes:
        text: What to say about it, in which `{}` stands for the operation and its line.
        remedy: What would put the table on rows.
        keras_remedy: The same in Keras's terms, for an operation that Keras runs.
    """

    def __init__(self, text: str, remedy: str, keras_remedy: str | None = None) -> None:
        self.text, self.remedy, self.keras_remedy = text, remedy, keras_remedy or remedy

    # Something reads all of the table, or of its gradient.
    NO_RULE = (
        "{} needs all of its rows at once",
        "Look the rows up first, and apply that to them alone. If it is part of the optimizer, "
        + _PARTITION,
        "Look the rows up first, and apply that to them alone. If it is part of the optimizer, "
        + _KERAS_OPTIMIZER,
    )
    FULL_PRODUCT = (
        "{} multiplies all of its rows",
        "Score only rows that you look up, as a sampled softmax does",
    )
    PENALTY = (
        "{} puts all of its rows into the loss",
        "Penalise only the rows that you look up, or use the optimizer's weight decay",
        "Give the layer an `activity_regularizer` in place of its `embeddings_regularizer`, or use "
        "the optimizer's `weight_decay`",
    )
    LOGGED = (
        "{} reads all of its rows for a value that training does not need",
        "Compute that value outside the step, and only now and then",
    )
    WEIGHT_STATISTIC = (
        "{} scales its update by a statistic of all its weights",
        f"Keep that for the other parameters, and {_PARTITION}, such as Adam after "
        "`optax.clip_by_global_norm`",
        f"Instead, {_KERAS_OPTIMIZER}",
    )
    UPDATE_STATISTIC = (
        "{} takes a statistic of its whole update, in which unused rows move",
        f"If that is clipping, move it to the start of the chain. Otherwise {_PARTITION}",
        f"Instead, {_KERAS_OPTIMIZER}",
    )
    MAY_BE_NAN = (
        "{} depends on whether its unused rows give 0 / 0 or 0 * inf",
        "Make those rows plainly zero, as in `g / (jnp.sqrt(v) + 1e-8)`, `g / jnp.maximum(n, 1)` "
        f"or `jnp.where(g != 0, x, 0)`. If it is part of the optimizer, {_PARTITION}",
        f"Instead, {_KERAS_OPTIMIZER}",
    )
    NEW_ARRAY = (
        "{} makes a new array with all of its rows",
        "Add noise or dropout to the rows that you look up. If it is part of the optimizer, "
        + _PARTITION,
    )

    # The rows outside the batch change.
    MOVES_BETWEEN_CALLS = (
        "{} moves the rows that the batch does not use, and these results cannot stay behind",
        "Use `ja.jit` outermost, with no `jax.jit` or other transformation around it, or put a "
        "`scan` of many steps under `sparse`",
        "Use `ja.jit_keras(model)` in place of `ja.sparse`",
    )
    CANNOT_CATCH_UP = (
        "{} changes the rows that the batch does not use, in a way that they cannot catch up on",
        f"Wrap the optimizer in `ja.lazy`, which leaves those rows as they are, or {_PARTITION}",
        f"Instead, {_KERAS_OPTIMIZER}",
    )
    TRANSFORMED = (
        "{} changes all of its rows outside the optimizer",
        "Do that to the batch's rows alone, as in `table.at[ids].set(f(table[ids]))`, or to the "
        "rows as you look them up",
        "Take the constraint off the layer, and put a layer after it that does the same to the "
        "rows that it looks up, such as `UnitNormalization`",
    )
    ACCUMULATES = (
        "{} keeps a sum of its whole gradient from one step to the next",
        "Add up the gradients of the micro-batches in a `lax.scan` inside the step, and apply the "
        "plain optimizer once",
        "Leave out `gradient_accumulation_steps`, and make the batch that many times as large",
    )
    SEVERAL_STEPS = (
        "{} takes a second step that moves the rows which the batch does not use",
        "Take one step a call, or take several in a `lax.scan`",
    )

    # The step hands on more than the table and its slots.
    RETURNS_GRADIENT = (
        "the step returns its whole gradient, from {}",
        "Apply the gradient inside the step, and return only its norm",
    )
    RETURNS_MORE = (
        "the step returns another array with all of its rows, beside the table and its slots",
        "Return the table and its slots once each, and compute anything else from them outside",
    )
    NOT_A_SUM = (
        "{} gathers its gradient in a way that is not a plain sum",
        "Add up the gradients as they are, in a `scan` of fixed length, and divide afterwards",
    )

    # The lookup is hidden.
    ENCLOSED = (
        "{} takes all of it in",
        "Look up its rows before that and pass them in, and keep callbacks out of a branch that "
        "updates it. If the whole step is in a `shard_map`, put `ja.sparse` inside that",
    )
    COPIED_BY_VMAP = (
        "{} copies it for each item, as `vmap` does for a `cond` or a `while_loop`",
        "Look up its rows before the `cond` or the loop, and pass them in",
    )
    PER_EXAMPLE = (
        "{} gives each example a gradient with all of its rows",
        "Differentiate the mean loss of the batch, or take each example's gradient with respect "
        "to the rows that it looks up",
    )
    ONE_HOT = (
        "{} looks up its rows by multiplying all of them with a one-hot or sparse array",
        "Write `table[ids]`, and add up the rows if there are several for each example",
        "Use an `Embedding` layer on the ids",
    )
    JOINED = (
        "{} joins, pads or slices it before the lookup",
        "Look up rows of the array itself, with ids that are shifted to fit",
    )
    OTHER_AXIS = (
        "{} does not pick whole rows by its first axis",
        "Store it with one row for each id along the first axis, and write `table[ids]`. For "
        "several tables in one array, write `table[level * rows + ids]`",
    )
    SYMBOLIC = (
        "{} has a symbolic size",
        "Export a batch of a fixed size, and pad shorter ones",
    )

    # These are not the program's fault.
    COVERED = (
        "the batch uses so much of it that a pass is quicker",
        "Nothing needs to change",
    )
    SMALL = (
        "it is so small that on an accelerator a pass is quicker",
        "Nothing needs to change",
    )
    ONLY_READ = (
        "it is not trained here, and {} reads all of it",
        "Nothing needs to change",
    )
    FAILED = (
        "jaxapply failed to interpret the step",
        "The step runs as it was written. Please report this, with the error that the environment "
        "variable `JAXAPPLY_SAFETY_NET=0` lets through",
    )


@dataclass(frozen=True)
class Obstacle:
    """Why a tall value, and so its whole family, must be built, and the equation to blame."""

    var: Var
    cause: Cause
    equation: Equation | None = None

"""Converting from a session, after a restore from a name-based checkpoint."""

import pytest
from runs import CASES, FORMULAS, SCHEDULE, SHAPES, START, Run, gap, gradient, tf, train_jax, v1

import jaxapply as ja

pytestmark = pytest.mark.tensorflow


def train_in_graph(make, path, resource, **options):
    """The gap after a restore from a name-based checkpoint into a new session."""
    with tf.Graph().as_default() as graph:
        variables = {
            name: tf.compat.v1.Variable(x.astype("float32"), name=name, use_resource=resource)
            for name, x in START.items()
        }
        grads = {name: tf.compat.v1.placeholder("float32", s) for name, s in SHAPES.items()}
        step = v1.get_or_create_global_step()
        optimizer = make()
        with tf.control_dependencies(
            [optimizer.apply_gradients([(grads[name], x) for name, x in variables.items()])]
        ):
            train = step.assign_add(1)
        initialize, saver = tf.compat.v1.global_variables_initializer(), v1.Saver()
    graph.finalize()

    def run(session, first, steps):
        for i in range(first, first + steps):
            values = gradient(session.run(variables), i)
            session.run(train, {grads[name]: x for name, x in values.items()})
        return session.run(variables)

    with tf.compat.v1.Session(graph=graph) as session:
        session.run(initialize)
        run(session, 0, 7)
        saver.save(session, str(path / "run"), write_meta_graph=False)
        theirs = run(session, 7, 50)
    with pytest.raises(ValueError, match="`session` must be given"):
        ja.from_tensorflow(optimizer, variables, **options)
    with tf.compat.v1.Session(graph=graph) as session:
        saver.restore(session, str(path / "run"))
        converted = ja.from_tensorflow(optimizer, variables, session=session, step=step, **options)
    return gap(train_jax(*converted, 7), theirs)


IN_GRAPH = {name: make for name, make in FORMULAS.items() if name.startswith("v1")} | {
    "v1 AdagradDA": lambda: v1.AdagradDAOptimizer(0.5, v1.get_global_step(), 0.2, 0.01, 0.02),
    **{x: CASES[x] for x in ("v1 tensor rate", "v1 variable rate", "legacy Nadam", "legacy decay")},
}


@pytest.mark.parametrize(
    ("case", "resource"), [*((case, True) for case in IN_GRAPH), ("v1 Adam", False)]
)
def test_graph_mode(case, resource, tmp_path):
    assert train_in_graph(IN_GRAPH[case], tmp_path, resource) < 1e-5


def test_a_name_based_checkpoint_restored_eagerly_is_refused(tmp_path):
    train_in_graph(v1.AdamOptimizer, tmp_path, True)
    with pytest.raises(ValueError, match="restore a `Saver` checkpoint in a graph"):
        Run(v1.AdamOptimizer).restore(str(tmp_path / "run")).convert()


def test_a_schedule_in_a_graph(tmp_path):
    def make():
        return v1.MomentumOptimizer(v1.exponential_decay(0.1, v1.get_global_step(), 10, 0.5), 0.8)

    with pytest.raises(ValueError, match="`learning_rate` must be given"):
        train_in_graph(make, tmp_path, True)
    assert train_in_graph(make, tmp_path, True, learning_rate=SCHEDULE) < 1e-5

"""Cases that optimizers commonly get wrong, each with the value that is right."""

import pickle
import re

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.catalogue import BACKEND, NAMES, make, tensorflow_only

import kopt
from kopt.backend.keras_internals import trained_by
from kopt.testing.harness import stepper


def after(optimizer, gradients, start=0.0, dtype="float32"):
    w = keras.Variable(np.array(start), dtype=dtype)
    for g in gradients:
        optimizer.apply([ops.convert_to_tensor(np.array(g), dtype)], [w])
    return ops.convert_to_numpy(w).astype("float64")


def sum_of_outputs(_, outputs):
    return ops.sum(outputs)


def embedding_model(optimizer, rows=3):
    model = keras.Sequential(
        [keras.Input((), dtype="int32"), layers.Embedding(rows, 1, embeddings_initializer="zeros")]
    )
    model.compile(optimizer, sum_of_outputs)
    return model


def fit_tokens(model, tokens):
    model.train_on_batch(np.array(tokens), np.zeros(len(tokens)))
    return model.get_weights()[0].ravel()


def test_a_repeated_token_moves_by_the_rate():
    assert fit_tokens(embedding_model(kopt.Adam(0.1)), [0] * 64) == pytest.approx([-0.1, 0, 0])


@pytest.mark.parametrize(("clip", "expected"), [("clipnorm", -0.0949), ("clipvalue", -0.1)])
def test_repeated_rows_are_summed_before_clipping(clip, expected):
    moved = fit_tokens(embedding_model(kopt.SGD(0.1, **{clip: 1})), [0, 0, 0, 1])
    assert moved[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", [kopt.Adam, kopt.RMSprop])
def test_lazy_rows_rest_until_they_are_touched(kind):
    model = embedding_model(kind(0.1, lazy=True, weight_decay=0.1))
    first = fit_tokens(model, [0, 0, 1])
    second = fit_tokens(model, [1, 2, 2])
    assert second[0] == first[0] != 0
    assert second[1] == pytest.approx(after(kind(0.1, weight_decay=0.1), [1, 1]))
    assert second[2] == pytest.approx(after(kind(0.1, weight_decay=0.1), [0, 2]))


@tensorflow_only
@pytest.mark.parametrize(
    "optimizer", [kopt.SGD, kopt.Adagrad, lambda: kopt.Adam(lazy=True, clipnorm=1)]
)
def test_a_sparse_step_makes_nothing_as_large_as_the_table(optimizer):
    import tensorflow as tf

    optimizer, table = optimizer(), keras.Variable(np.zeros((50_000, 4), "float32"))
    step = tf.function(lambda rows, at: optimizer.apply([tf.IndexedSlices(rows, at)], [table]))
    graph = step.get_concrete_function(
        tf.TensorSpec((None, 4)), tf.TensorSpec((None,), "int32")
    ).graph
    shapes = [x.shape for op in graph.get_operations() for x in op.outputs]
    assert not any(shape.rank and shape[0] == 50_000 for shape in shapes)
    assert not any("Call" in op.type for op in graph.get_operations())
    refused = "clipvalue" if getattr(optimizer, "lazy", False) else "weight_decay"
    with pytest.raises(ValueError, match=refused):
        setattr(optimizer, refused, 0.1)


def test_a_schedule_counts_updates_and_the_average_moves_once_for_each():
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0, 1], [1.0, 10.0, 100.0])
    optimizer = kopt.SGD(schedule, gradient_accumulation_steps=4, use_ema=True, ema_momentum=0.5)
    assert after(optimizer, [1] * 12) == -111
    optimizer.finalize_variable_values(trained_by(optimizer))
    assert trained_by(optimizer)[0].numpy() == ((-1 - 11) / 2 - 111) / 2


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_gradient_from_an_earlier_accumulated_batch_is_not_lost():
    optimizer, one = kopt.SGD(1, gradient_accumulation_steps=2, weight_decay=0.5), ops.ones(())
    weights = [keras.Variable(2.0) for _ in range(3)]
    optimizer.apply([one, one, None], weights)
    optimizer.apply([one, None, None], weights)
    assert [w.numpy() for w in weights] == [0, 0.5, 2]


def test_narrow_weights_train():
    assert after(kopt.Adam(), [1] * 20, 1, "bfloat16") == pytest.approx(0.98, abs=0.002)
    for g in (0.001, 300):
        assert after(kopt.Adam(), [g] * 3, 0, "float16") == pytest.approx(-0.003, rel=1e-3)


@tensorflow_only
def test_float64_is_exact_whatever_floatx_is():
    assert after(kopt.Adam(), [0.3] * 5, 1, "float64") == pytest.approx(
        1 - 5e-3 * 0.3 / (0.3 + 1e-8), abs=1e-14
    )


def test_tiny_gradients_follow_the_paper():
    assert after(kopt.Adam(1, epsilon=1e-7), [1e-6]) == pytest.approx(-1 / 1.1, rel=1e-5)


@pytest.mark.parametrize(
    "name", [x for x in NAMES if hasattr(make(x), "epsilon") and x != "Adadelta"]
)
def test_a_zero_denominator_gives_a_step_of_zero(name):
    weights = keras.Variable(np.ones((2, 2), "float32"))
    step = stepper(make(name, epsilon=0, weight_decay=None), [weights], "eager")
    for _ in range(7):
        step([ops.zeros((2, 2))])
    assert np.array_equal(weights.numpy(), np.ones((2, 2)))


def test_adan_weights_the_difference_of_gradients_as_its_authors_do():
    optimizer, w = kopt.Adan(0.1), keras.Variable(1.0)
    for _ in range(10):
        optimizer.apply([ops.convert_to_tensor(w)], [w])
    assert w.numpy() == pytest.approx(0.05599, abs=1e-5)


def test_adafactor_survives_a_large_gradient_with_idle_rows():
    gradient = np.pad(np.full((127, 127), 2e4), (1, 0))
    expected = np.pad(np.full((127, 127), 0.999), (1, 0), constant_values=1)
    np.testing.assert_allclose(
        after(kopt.Adafactor(), [gradient], np.ones((128, 128))), expected, atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("batches", [None, 2])
def test_a_late_first_gradient_moves_by_the_rate_also_after_saving(batches):
    optimizer, weights = (
        kopt.Adam(0.1, gradient_accumulation_steps=batches),
        [keras.Variable(0.0) for _ in range(3)],
    )
    for _ in range(40):
        optimizer.apply([ops.ones(()), ops.ones(()), None], weights)
    optimizer = pickle.loads(pickle.dumps(optimizer))
    for _ in range(3 * (batches or 1)):
        optimizer.apply([ops.ones(())] * 3, weights)
    assert weights[2].numpy() == pytest.approx(-0.3, rel=1e-5)


class RestsNowAndThen(kopt.Optimizer):
    elementwise = True

    def rule(self, g, w, state, h):
        return ops.cond(h.every(2), lambda: g, lambda: 0 * g), state


def test_an_elementwise_rule_may_branch_on_its_count():
    optimizer, weights = RestsNowAndThen(), [keras.Variable([0.0, 0.0]) for _ in range(3)]
    for _ in range(5):
        optimizer.apply([ops.ones(2)] * 3, weights)
    assert [w.numpy()[0] for w in weights] == [-2] * 3


@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm"])
@pytest.mark.parametrize("scale", [1e19, 1e36])
def test_a_huge_gradient_is_clipped_and_not_lost(clip, scale):
    assert after(kopt.SGD(1, **{clip: 1}), [[3 * scale, 4 * scale]], [0, 0]) == pytest.approx(
        [-0.6, -0.8]
    )


def averages_of(name):
    return [x for x in make(name).get_config() if re.search("^(adam_)?beta_.$|^rho|^momentum", x)]


@pytest.mark.parametrize("name", [x for x in NAMES if averages_of(x)])
def test_no_average_that_is_switched_off_makes_the_first_steps_huge(name):
    """Each either is refused, or moves a weight by at most a hundred times the rate."""
    extras = (
        [{"centered": True}, {"centered": True, "bias_correction": True}]
        if name == "RMSprop"
        else [{}]
    )
    for settings in [extra | {x: 0} for x in averages_of(name) for extra in extras]:
        try:
            optimizer = make(name, learning_rate=1e-3, fuse=False, **settings)
        except ValueError as error:
            assert "would be huge" in str(error)
        else:
            assert np.abs(after(optimizer, [[1, -2]] * 2, [1, 1]) - 1).max() < 0.1, settings


def test_adabelief_without_momentum_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="g - m, which is 0"):
        kopt.AdaBelief(beta_1=0)
    with pytest.raises(ValueError, match="g - m, which is 0"):
        kopt.Lookahead(kopt.AdaBelief()).beta_1 = 1e-6


@tensorflow_only
def test_it_does_not_fuse_on_a_machine_where_keras_would_not_use_xla(monkeypatch):
    import tensorflow as tf

    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.processor", lambda: "arm")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: ["Metal"])
    optimizer, w = kopt.Adam(), keras.Variable(1.0)
    step = tf.function(lambda: optimizer.apply([tf.ones(())], [w])).get_concrete_function()
    assert "_XlaMustCompile" not in str(step.graph.as_graph_def())


def test_debiased_momentum_steps_by_the_rate_under_a_constant_gradient():
    assert after(kopt.DebiasedMomentum(0.1), [2] * 7) == pytest.approx(-1.4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [kopt.Adam, kopt.Adagrad, kopt.RMSprop, kopt.Adamax, kopt.Nadam])
def test_adaptive_rules_ignore_the_scale_and_mirror_the_sign_of_gradients(kind, seed):
    rng = np.random.default_rng(seed)
    gradients, scale = rng.normal(size=(6, 3)), 10 ** rng.uniform(-4, 4)
    plain, scaled = (
        after(kind(epsilon=0, fuse=False), gradients * x, [0] * 3) for x in (1, -scale)
    )
    np.testing.assert_allclose(scaled, -plain, rtol=1e-4, atol=1e-8)


@tensorflow_only
def test_the_rule_is_fused_where_keras_leaves_xla_off():
    import tensorflow as tf

    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    model.compile(kopt.Adam(), "mse", jit_compile=False)
    graph = (
        tf.function(model.train_step)
        .get_concrete_function((tf.ones((1, 3)), tf.ones((1, 2))))
        .graph
    )
    assert any(
        "_XlaMustCompile" in op.node_def.attr and op.get_attr("_XlaMustCompile")
        for op in graph.get_operations()
    )
    assert "Sqrt" not in {op.type for op in graph.get_operations()}


@tensorflow_only
@pytest.mark.parametrize("name", NAMES)
def test_update_step_lowers_to_xla(name):
    import tensorflow as tf

    optimizer, w = make(name), keras.Variable(np.ones((2, 2), "float32"))
    optimizer.build([w])
    step = tf.function(
        lambda g: optimizer.update_step(g, w, 0.1), jit_compile=True, autograph=False
    )
    assert "HloModule" in step.experimental_get_compiler_ir(tf.ones((2, 2)))("hlo")


def repeat(optimizer, w, gradient, steps):
    """Many steps in one compiled loop."""
    import tensorflow as tf

    optimizer.build([w])

    @tf.function(jit_compile=True)
    def run():
        for t in tf.range(1, steps + 1):
            optimizer.apply([gradient(t)], [w])

    run()
    return w.numpy()


@tensorflow_only
@pytest.mark.parametrize(
    ("optimizer", "rate"),
    [(lambda: kopt.SGD(2 / 101), 0.980), (lambda: kopt.Momentum(4 / 121, (9 / 11) ** 2), 0.818)],
)
def test_tuned_descent_contracts_as_theory_says(optimizer, rate):
    curvatures, optimizer = np.array([1.0, 100.0]), optimizer()
    w = keras.Variable(np.ones(2), dtype="float64")
    sizes = [np.linalg.norm(repeat(optimizer, w, lambda _: w * curvatures, 500)) for _ in range(2)]
    assert (sizes[1] / sizes[0]) ** (1 / 500) == pytest.approx(rate, abs=0.002)


class InverseRoot(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return ops.rsqrt(ops.cast(step + 1, "float32"))


@tensorflow_only
@pytest.mark.parametrize(("amsgrad", "end"), [(False, 1), (True, -1)])
def test_adam_fails_on_the_example_of_reddi_et_al_and_amsgrad_does_not(amsgrad, end):
    x = keras.Variable(0.0)
    x.constraint = lambda x: ops.clip(x, -1, 1)
    optimizer = kopt.Adam(InverseRoot(), 0.9, 0.99, amsgrad=amsgrad)
    found = repeat(optimizer, x, lambda t: ops.where(t % 101 == 1, 1010.0, -10.0), 1_000_000)
    assert found == pytest.approx(end, abs=0.05)


@pytest.mark.slow
def test_importing_kopt_needs_only_keras_and_its_backend():
    import subprocess
    import sys

    absent = ["mlflow", "cloudpickle", "kopt.experiments"] + ["tensorflow"] * (
        BACKEND != "tensorflow"
    )
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import keras, kopt; "
    code += (
        "w = keras.Variable(1.0); kopt.SGD(0.25).apply([keras.ops.ones(())], [w]); print(w.numpy())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "0.75"

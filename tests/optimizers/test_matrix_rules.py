"""Muon, SOAP and Shampoo on real models: routing, shapes and the cost of their factors."""

import math

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.catalogue import tensorflow_only

import kopt
from kopt.testing.harness import stepper


@pytest.fixture
def model():
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(20, 6, name="words")(tokens)
    x = layers.Conv1D(8, 3, name="conv")(x)
    x = layers.MultiHeadAttention(2, 5, name="attention")(x, x)
    x = layers.Dense(7, name="hidden")(layers.LayerNormalization(name="norm")(x))
    return keras.Model(tokens, layers.Dense(3, name="head")(x))


def bound(optimizer, model):
    optimizer.bind(model)
    return optimizer, model.weights


HIDDEN = {
    "conv/kernel": "muon 18x8",
    "attention/query/kernel": "muon 8x10",
    "attention/key/kernel": "muon 8x10",
    "attention/value/kernel": "muon 8x10",
    "attention/attention_output/kernel": "muon 10x8",
    "hidden/kernel": "muon 8x7",
}


def orthogonalized(routing):
    return {path: rule for path, rule in routing.items() if rule != "adamw"}


def test_muon_takes_the_hidden_matrices_only(model):
    optimizer, weights = bound(kopt.Muon(), model)
    assert orthogonalized(optimizer.routing(weights)) == HIDDEN


def test_muon_steps_as_its_routing_says(model):
    optimizer, weights = bound(kopt.Muon(1, rms_rate=None, ns_steps=8), model)
    before, rng = [w.numpy() for w in weights], np.random.default_rng(0)
    stepper(optimizer, weights, "eager")(
        [ops.convert_to_tensor(rng.normal(size=w.shape), "float32") for w in weights]
    )
    for w, old in zip(weights, before, strict=True):
        step = old - w.numpy()
        if w.path in HIDDEN:
            rows, columns = map(int, HIDDEN[w.path][5:].split("x"))
            values = np.linalg.svd(step.reshape(rows, columns))[1] / math.sqrt(
                max(1, columns / rows)
            )
            assert np.all((values > 0.65) & (values < 1.2))
        else:
            np.testing.assert_allclose(np.abs(step), 1, atol=1e-3)


def test_overridden_routing_survives_saving(tmp_path, model):
    model.compile(kopt.Muon(exclude_layers=["attention"], include_layers=["head", "words"]), "mse")
    model.optimizer.build(model.weights)
    model.save(tmp_path / "model.keras")
    assert orthogonalized(
        keras.models.load_model(tmp_path / "model.keras").optimizer.routing()
    ) == {
        "words/embeddings": "muon 20x6",
        "conv/kernel": "muon 18x8",
        "hidden/kernel": "muon 8x7",
        "head/kernel": "muon 7x3",
    }
    with pytest.raises(ValueError, match="'decoder' matches no variable"):
        kopt.Muon(exclude_layers=["decoder"]).build(model.weights)


@pytest.mark.parametrize("kind", [kopt.SOAP, kopt.Shampoo])
def test_rank_deficient_and_diverged_gradients_raise_nothing(kind, model):
    optimizer, weights = bound(kind(precondition_frequency=2), model)
    step = stepper(optimizer, weights, "eager")
    for value in (0, 1, 1, 1e-12, 1):
        step([ops.ones(w.shape) * value for w in weights])
    assert all(np.isfinite(w.numpy()).all() for w in weights)
    for _ in range(2):
        step([ops.ones(w.shape) * np.nan for w in weights])
    assert all(np.isnan(w.numpy()).all() for w in weights)


def test_soap_factors_follow_the_matrix_shapes(model):
    optimizer, weights = bound(kopt.SOAP(), model)
    optimizer.build(weights)
    shapes = {v.name: tuple(v.shape) for v in optimizer.variables}
    assert [shapes[f"conv_kernel_factor_{i}"] for i in (0, 1)] == [(18, 18), (8, 8)]
    # The query's, the key's and the value's are one stack.
    assert [shapes[f"attention_query_kernel_factor_{i}"] for i in (0, 1)] == [
        (3, 8, 8),
        (3, 10, 10),
    ]


@pytest.mark.parametrize("kind", [kopt.SOAP, kopt.Shampoo])
def test_a_large_embedding_gets_no_large_factor(kind):
    optimizer, table = kind(), keras.Variable(np.zeros((50_000, 16), "float32"), name="embeddings")
    optimizer.apply([ops.ones(table.shape)], [table])
    assert sum(math.prod(v.shape) for v in optimizer.variables) < 2.01 * 50_000 * 16


@tensorflow_only
@pytest.mark.parametrize(
    ("kind", "name", "steps"), [(kopt.SOAP, "basis_0", [1, 4, 7]), (kopt.Shampoo, "root_0", [3, 6])]
)
def test_preconditioners_are_refreshed_only_when_due_under_xla(kind, name, steps):
    import tensorflow as tf

    optimizer, w = kind(precondition_frequency=3), keras.Variable(np.zeros((3, 3), "float32"))
    step, refreshed = tf.function(lambda g: optimizer.apply([g], [w]), jit_compile=True), []
    optimizer.build([w])
    (factor,) = (v for v in optimizer.variables if v.name.endswith(name))
    for t in range(1, 8):
        before = factor.numpy()
        step(tf.random.stateless_normal((3, 3), (0, t)))
        refreshed += [t] * (not np.array_equal(before, factor.numpy()))
    assert refreshed == steps
    assert " conditional(" in step.experimental_get_compiler_ir(tf.ones((3, 3)))("optimized_hlo")

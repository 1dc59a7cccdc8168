"""A model with LoRA goes on learning after Keras has merged its adapters into a file."""

import keras
import numpy as np
import pytest
from keras import layers

import kopt

pytestmark = pytest.mark.filterwarnings("error:.*(LoRA adapters|afresh)")
RNG = np.random.default_rng(0)
X, Y = RNG.integers(6, size=(32, 4)), RNG.normal(size=(32, 2)).astype("float32")


@keras.saving.register_keras_serializable("tests")
class LoadedLate(keras.Model):
    """Keras loads attributes by the alphabet, so this one's come after its optimizer."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.whole = adapted()

    def call(self, x):
        return self.whole(x)


def adapted(mode=None):
    parts = [layers.Embedding(6, 4), layers.Conv1D(4, 2, use_bias=False)]
    parts += [layers.EinsumDense("btd,dnh->btnh", (3, 2, 2)), layers.Flatten()]
    model = keras.Sequential(
        [keras.Input((4,), dtype="int32"), *parts, layers.Dense(2, use_bias=False)]
    )
    if mode:
        model.layers[-1].quantize(mode)
    for layer in model.layers:
        if hasattr(layer, "enable_lora"):
            layer.enable_lora(2, lora_alpha=3)
    return model


def compiled(model):
    model.compile(kopt.Momentum(0.02), "mse")
    return model


def losses(model, epochs=3):
    return model.fit(X, Y, 8, epochs, shuffle=False, verbose=0).history["loss"]


@pytest.mark.parametrize("build", [adapted, pytest.param(LoadedLate, marks=pytest.mark.slow)])
def test_it_resumes_from_either_kind_of_file(build, tmp_path):
    keras.utils.set_random_seed(0)
    model, rebuilt = compiled(build()), compiled(build())
    losses(model)
    model.save(tmp_path / "a.keras")
    model.save_weights(tmp_path / "a.weights.h5")
    rebuilt(X)
    rebuilt.load_weights(tmp_path / "a.weights.h5")
    copies = [keras.models.load_model(tmp_path / "a.keras"), rebuilt]
    expected = losses(model)
    assert expected[-1] < 0.99 * expected[0]
    model.load_weights(tmp_path / "a.weights.h5")
    for copy in (*copies, model):
        np.testing.assert_allclose(losses(copy), expected, rtol=1e-5)


@pytest.mark.parametrize("mode", [None, "int8"])
def test_adapters_that_cannot_be_put_back_start_again_and_say_so(mode, tmp_path):
    keras.utils.set_random_seed(0)
    model = compiled(adapted(mode))
    losses(model)
    model.save(tmp_path / "a.keras")
    before = keras.models.load_model(tmp_path / "a.keras", compile=False).predict(X, verbose=0)
    with pytest.warns(UserWarning, match=f"^{1 if mode else 4} LoRA adapters were all zeros"):
        loaded = keras.models.load_model(tmp_path / "a.keras", compile=bool(mode))
        if not mode:
            compiled(loaded).optimizer.build(loaded.trainable_variables)
    np.testing.assert_allclose(loaded.predict(X, verbose=0), before, atol=1e-5)
    losses(loaded)
    assert all(v.numpy().any() for v in loaded.trainable_variables)

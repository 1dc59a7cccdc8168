"""An optimizer knows its model: roles, matrix shapes and names."""

import gc
import json
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.catalogue import BACKEND

import kopt

torch_only = pytest.mark.skipif(BACKEND != "torch", reason="PyTorch's modules")


def routing(model, **settings):
    """The matrices that Muon takes after `compile`, by layer and variable."""
    model.compile(kopt.Muon(**settings), "mse")
    model.optimizer.build(model.trainable_variables)
    found = model.optimizer.routing().items()
    return {"/".join(path.split("/")[-2:]): rule[5:] for path, rule in found if rule != "adamw"}


def around(layer, *shape):
    return keras.Sequential([keras.Input(shape), layer, layers.Flatten(), layers.Dense(3)])


@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (lambda: layers.EinsumDense("btd,ndh->btnh", (5, 4, 8)), (5, 32), ["32x32"]),
        (lambda: layers.EinsumDense("btd,dnh->btnh", (5, 4, 8)), (5, 32), ["32x32"]),
        (lambda: layers.EinsumDense("...nh,dnh->...d", (6,), bias_axes="d"), (4, 8), ["32x6"]),
        (lambda: layers.EinsumDense("btd,dh->bth", (5, 7), bias_axes="th"), (5, 3), ["3x7"]),
        (lambda: layers.Conv2DTranspose(16, 3), (5, 5, 4), ["36x16"]),
        (lambda: layers.Conv1DTranspose(6, 2), (5, 4), ["8x6"]),
        (lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), (5, 5, 4), ["9x8"]),
        (lambda: layers.SeparableConv1D(6, 3), (5, 4), ["3x4", "4x6"]),
        (lambda: layers.GRU(4), (5, 3), ["3x12", "4x12"]),
        (lambda: layers.ConvLSTM1D(2, 3), (2, 5, 3), ["9x8", "6x8"]),
        (lambda: layers.PReLU(), (5, 3), []),
        (lambda: layers.LayerNormalization(axis=(1, 2)), (5, 3), []),
    ],
)
def test_a_matrix_shape_comes_from_the_layer(layer, shape, expected):
    assert list(routing(around(layer(), *shape)).values()) == expected


@pytest.mark.parametrize("kind", [kopt.Muon, kopt.SOAP, kopt.Shampoo])
def test_a_kernel_steps_alike_however_its_axes_are_ordered(kind):
    rng, moved = np.random.default_rng(0), []
    gradients = rng.normal(size=(12, 4, 4)).astype("float32")
    for equation, order in (("bd,dnh->bnh", (0, 1, 2)), ("bd,ndh->bnh", (1, 0, 2))):
        model = around(layers.EinsumDense(equation, (2, 2), kernel_initializer="zeros"), 4)
        model.compile(kind(0.1))
        for g in gradients:
            model.optimizer.apply([g.reshape(4, 2, 2).transpose(order)], model.weights[:1])
        moved.append(model.weights[0].numpy().transpose(order))
    assert np.abs(moved[0]).min() > 0
    np.testing.assert_allclose(*moved, atol=1e-5)


def two_heads():
    x = keras.Input((4,))
    hidden = layers.Dense(5, name="hidden")(x)
    first = layers.Softmax()(layers.Dense(3, name="first")(hidden))
    deeper = layers.Dense(6, name="deeper")(hidden)
    return keras.Model(x, [first, layers.Dense(2, name="second")(deeper)])


def test_the_output_layers_are_those_that_make_the_outputs():
    assert routing(two_heads()) == {"hidden/kernel": "4x5", "deeper/kernel": "5x6"}


def test_a_head_with_lora_or_a_frozen_one_leaves_the_hidden_kernels_to_muon():
    model = two_heads()
    model.get_layer("first").enable_lora(2)
    model.get_layer("second").trainable = False
    model.get_layer("deeper").enable_lora(3)
    assert routing(model) == {
        "hidden/kernel": "4x5",
        "deeper/lora_kernel_a": "5x3",
        "deeper/lora_kernel_b": "3x6",
    }


@pytest.mark.parametrize("by_function", [False, True])
def test_given_only_the_backbone_it_takes_all_of_that(by_function, tmp_path):
    model, muon, adam = two_heads(), kopt.Muon(exclude_from_weight_decay=["first"]), kopt.Adam()
    routes = keras.optimizers.OptimizerMap(muon, {"(first|second)/.*": adam})
    model.compile(
        keras.optimizers.MultiOptimizer(routes.__call__ if by_function else routes), ["mse"] * 2
    )
    model.train_on_batch(np.ones((2, 4)), [np.ones((2, 3)), np.ones((2, 2))])
    assert sorted(muon.routing().values()) == ["adamw", "adamw", "muon 4x5", "muon 5x6"]
    if not by_function:
        model.save(tmp_path / "model.keras")
        loaded = keras.models.load_model(tmp_path / "model.keras").optimizer
        pairs = zip(loaded.variables, model.optimizer.variables, strict=True)
        assert all(np.array_equal(a.numpy(), b.numpy()) for a, b in pairs)


class Linear(layers.Layer):
    def build(self, shape):
        self.w = self.add_weight((shape[-1], 6), name="w")
        self.positions = self.add_weight((1, shape[1], 6), name="positions")

    def call(self, x):
        return ops.matmul(x, self.w) + self.positions


class HeadFirst(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head, self.words = layers.Dense(3, name="head"), layers.Embedding(9, 4)
        self.own, self.hidden = Linear(name="own"), layers.Dense(5, name="hidden")

    def call(self, tokens):
        hidden = self.hidden(self.own(self.words(tokens)))
        return ops.reshape(self.head(hidden), (ops.shape(hidden)[0], -1))


def test_it_sees_into_a_subclassed_model_that_fit_builds():
    model = HeadFirst()
    model.compile(kopt.Muon(), "mse")
    model.fit(np.ones((4, 2), "int32"), np.ones((4, 6)), verbose=0)
    taken = {
        path.split("/", 1)[1]: x for path, x in model.optimizer.routing().items() if x != "adamw"
    }
    assert taken == {"own/w": "muon 4x6", "hidden/kernel": "muon 6x5"}


class NeedsIntegers(keras.Model):
    """Keras records that it takes two inputs, but not that one of them must be integers."""

    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(5, name="hidden"), layers.Dense(3, name="head")

    def call(self, inputs):
        dtypes = [keras.backend.standardize_dtype(x.dtype) for x in inputs]
        if dtypes != ["int32", "float32"]:
            raise TypeError(f"wrong dtypes: {dtypes}")
        return self.head(self.hidden(ops.cast(inputs[0], "float32") + inputs[1]))


MIXED, TARGETS = (np.ones((4, 2), "int32"), np.ones((4, 2), "float32")), np.ones((4, 3))


class OneBatch(keras.utils.PyDataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return MIXED, TARGETS


@pytest.mark.parametrize(
    ("train", "batches"),
    [
        (lambda model: model.fit(MIXED, TARGETS, verbose=0), 1),
        (lambda model: model.fit(OneBatch(), verbose=0), 1),
        (lambda model: model.fit(((MIXED, TARGETS) for _ in range(3)), verbose=0), 3),
        (lambda model: model.train_on_batch(MIXED, TARGETS), 1),
    ],
)
def test_where_the_input_spec_fails_it_uses_the_batch_and_loses_none(train, batches):
    model = NeedsIntegers()
    model.compile(kopt.Muon(layer_decay=0.5), "mse")
    train(model)
    assert list(model.optimizer.routing().values()) == ["muon 2x5", "adamw", "adamw", "adamw"]
    assert model.optimizer.iterations.numpy() == batches


@pytest.mark.parametrize("make", [kopt.Muon, lambda: kopt.Adam(layer_decay=0.5)])
def test_without_a_batch_the_error_gives_the_cause_and_bind_takes_one(make):
    model, optimizer = NeedsIntegers(), make()
    model(MIXED)
    optimizer.bind(model)
    with pytest.raises(ValueError, match=r"(?s)bind\(model, inputs\).*TypeError.*wrong dtypes"):
        optimizer.build(model.weights)
    optimizer.bind(model, MIXED)
    optimizer.build(model.weights)


def test_an_optimizer_does_not_borrow_the_model_of_another():
    model = two_heads()
    model.compile(kopt.Adam())
    with pytest.raises(ValueError, match=r"optimizer.bind\(model\)"):
        kopt.Muon().build(model.weights)


def test_a_tied_embedding_is_the_head():
    tokens, words = keras.Input((None,), dtype="int32"), layers.ReversibleEmbedding(9, 4)
    outputs = words(layers.Dense(4, name="hidden")(words(tokens)), reverse=True)
    assert routing(keras.Model(tokens, outputs)) == {"hidden/kernel": "4x4"}


class Pair(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second = two_heads(), around(layers.Dense(7, name="inner"), 2)


def test_a_model_that_only_holds_others_has_their_outputs():
    assert set(routing(Pair())) == {"hidden/kernel", "deeper/kernel", "inner/kernel"}


@torch_only
def test_pytorch_modules():
    from torch import nn

    class Mixed(keras.Model):
        def __init__(self):
            super().__init__()
            self.head, self.words = nn.Linear(6, 3), nn.Embedding(9, 4)
            self.body = nn.Sequential(nn.Conv2d(4, 16, 3), nn.ConvTranspose2d(16, 6, 2))

        def call(self, tokens):
            return self.head(self.body(self.words(tokens).permute(0, 3, 1, 2)).mean((2, 3)))

    model = Mixed()
    model.compile(kopt.Muon(weight_decay=0.1, exclude_from_weight_decay=["bias"]), "mse")
    model.fit(np.ones((4, 5, 5), "int64"), np.ones((4, 3)), verbose=0)
    assert [x for x in model.optimizer.routing().values() if x != "adamw"] == [
        "muon 36x16",
        "muon 64x6",
    ]


@keras.saving.register_keras_serializable("tests")
class Mixer(layers.Layer):
    def build(self, shape):
        self.w = self.add_weight((3, shape[-1], 2), name="w")

    def call(self, x):
        return ops.einsum("bd,ndh->bnh", x, self.w)


@pytest.mark.parametrize("kind", [kopt.Muon, kopt.SOAP, kopt.Shampoo])
def test_what_cannot_be_told_is_an_error_that_shows_how_to_say_it(kind, tmp_path):
    model = around(Mixer(name="mixer"), 4)
    model.compile(kind(), "mse")
    with pytest.raises(ValueError, match=r"mixer/w, of shape \(3, 4, 2\).*kopt.set_role"):
        model.optimizer.build(model.weights)
    kopt.set_role(model.weights[0], "hidden", input_axes=[1])
    model.train_on_batch(np.ones((2, 4)), np.ones((2, 3)))
    # What was said is in the file, and nowhere in the loaded layer.
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.plan(loaded.weights)[0].shape == (4, 6)
    for each in (model, loaded):
        each.train_on_batch(np.ones((2, 4)), np.ones((2, 3)))
    assert np.array_equal(loaded.weights[0].numpy(), model.weights[0].numpy())


def test_a_custom_loop_is_asked_to_bind():
    model, optimizer = two_heads(), kopt.Muon()
    with pytest.raises(ValueError, match=r"role of hidden/kernel.*optimizer.bind\(model\)"):
        optimizer.build(model.weights)
    wrapper = kopt.Lookahead(optimizer)
    wrapper.bind(model)
    assert [x.kind for x in wrapper.roles(model.weights[::2])].count("output") == 2


@pytest.mark.parametrize(
    ("arguments", "message"), [(["head"], "`kind` must be"), (["hidden", [2]], "must list axes")]
)
def test_a_wrong_role_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        kopt.set_role(keras.Variable(np.ones((2, 2))), *arguments)


def nested():
    x = keras.Input((2,))
    hidden = layers.BatchNormalization(name="norm")(layers.Dense(2, name="inner")(x))
    y = keras.Input((2,))
    return keras.Model(y, layers.Dense(1, name="head")(keras.Model(x, hidden, name="backbone")(y)))


def spared(model, patterns):
    model.compile(kopt.SGD(weight_decay=1, exclude_from_weight_decay=patterns))
    weights = model.trainable_variables
    for w in weights:
        w.assign(ops.ones(w.shape))
    model.optimizer.apply([ops.zeros(w.shape) for w in weights], weights)
    return [w.path for w in weights if np.all(w.numpy() == 1)]


def test_patterns_see_nested_models():
    assert spared(nested(), ["backbone"]) == [
        "inner/kernel",
        "inner/bias",
        "norm/gamma",
        "norm/beta",
    ]
    assert spared(nested(), ["backbone/inner/bias"]) == ["inner/bias"]


def test_patterns_see_frozen_layers_and_a_misspelt_one_is_still_an_error():
    model = nested()
    model.get_layer("backbone").trainable = False
    assert spared(model, ["bias", "gamma", "beta"]) == ["head/bias"]
    with pytest.raises(ValueError, match="'gama' matches no variable"):
        spared(model, ["gama"])


def test_an_optimizer_keeps_no_model_alive():
    model, optimizer = two_heads(), kopt.Muon(kopt.schedules.Linear(0.1))
    model.compile(optimizer, ["mse"] * 2)
    model.fit(np.ones((2, 4)), [np.ones((2, 3)), np.ones((2, 2))], verbose=0)
    reference = weakref.ref(model)
    del model
    keras.backend.clear_session()
    gc.collect()
    assert reference() is None and "muon 4x5" in optimizer.routing().values()


def experts():
    return around(layers.EinsumDense("bed,edf->bef", (4, 8), name="experts"), 4, 6)


@pytest.mark.parametrize("kind", [kopt.Muon, kopt.SOAP, kopt.Shampoo])
def test_each_expert_steps_as_a_matrix_of_its_own_would(kind):
    settings = {} if kind is kopt.Muon else {"precondition_frequency": 2, "max_precondition_dim": 6}
    model, together, apart = experts(), kind(0.1, **settings), kind(0.1, **settings)
    kernel, rng = model.weights[0], np.random.default_rng(0)
    matrices = [keras.Variable(x) for x in kernel.numpy()]
    together.bind(model)
    for _ in range(3):
        g = (rng.normal(size=kernel.shape) * [[[1]], [[0.3]], [[0.1]], [[0.01]]]).astype("float32")
        together.apply([ops.convert_to_tensor(g)], [kernel])
        apart.apply([*map(ops.convert_to_tensor, g)], matrices)
    np.testing.assert_allclose(kernel.numpy(), [x.numpy() for x in matrices], atol=1e-4)


def test_batch_axes_can_be_said_or_denied_and_are_saved(tmp_path):
    model = experts()
    assert routing(model) == {"experts/kernel": "4x6x8"}
    kopt.set_role(model.weights[0], "hidden", batch_axes=[])
    assert routing(model) == {"experts/kernel": "6x32"}
    model = around(Mixer(name="mixer"), 4)
    kopt.set_role(model.weights[0], "hidden", batch_axes=[0])
    assert routing(model) == {"mixer/w": "3x4x2"}
    model.save(tmp_path / "model.keras")
    assert (
        "muon 3x4x2"
        in keras.models.load_model(tmp_path / "model.keras").optimizer.routing().values()
    )
    with pytest.raises(ValueError, match="Axis 0 can't be in both"):
        kopt.set_role(model.weights[0], "hidden", input_axes=[0], batch_axes=[-3])
    with pytest.raises(ValueError, match="`batch_axes` must list axes of"):
        kopt.set_role(model.weights[0], "hidden", batch_axes=[3])


@pytest.mark.filterwarnings("error:.*starts afresh")
def test_experts_that_format_2_joined_stay_joined():
    old, new, store = experts(), experts(), {}
    kopt.set_role(old.weights[0], "hidden", batch_axes=[])
    for model in (old, new):
        model.compile(kopt.SOAP(), "mse")
        model.optimizer.build(model.weights)
    old.optimizer.save_own_variables(store)
    header = json.loads(store["header"].tobytes())
    header |= {"format": 2, "roles": [role[:2] for role in header["roles"]]}
    new.optimizer.load_own_variables(
        store | {"header": np.frombuffer(json.dumps(header).encode(), "uint8")}
    )
    assert str(new.optimizer.plan(new.weights)[0]) == "6x32"


def test_a_pattern_selects_the_same_whichever_numbers_keras_gave_the_layers():
    def build():
        norms = [layers.LayerNormalization(center=False) for _ in range(2)]
        named = [layers.Dense(2, use_bias=False, name=name) for name in ("head", "head_2")]
        return keras.Sequential([keras.Input((2,)), *norms, *named])

    keras.backend.clear_session()
    for model in (build(), build()):
        paths = [w.path for w in model.weights]
        assert spared(model, ["layer_normalization"]) == paths[:2]
        assert spared(model, ["sequential/layer_normalization/gamma", "head"]) == paths[:3]
        assert spared(model, [f"^{model.layers[0].name}$"]) == paths[:1]


def test_a_part_of_a_layers_name_selects_nothing_and_the_error_shows_how_to():
    with pytest.raises(ValueError, match=r"'back' matches no variable.*write '\.\*\(back\)\.\*'"):
        spared(nested(), ["back"])
    assert spared(nested(), [".*(back).*"]) == spared(nested(), ["backbone"])


@pytest.mark.parametrize("mode", [None, "int8"])
def test_lora_is_routed_alike_over_quantized_kernels_and_before_building(mode):
    model = two_heads()
    if mode:
        model.quantize(mode)
    for layer in model.layers:
        if isinstance(layer, layers.Dense):
            layer.enable_lora(2)
    model.compile(kopt.Muon(), "mse")
    assert {k: x[5:] for k, x in model.optimizer.routing().items() if x != "adamw"} == {
        "hidden/lora_kernel_a": "4x2",
        "hidden/lora_kernel_b": "2x5",
        "deeper/lora_kernel_a": "5x2",
        "deeper/lora_kernel_b": "2x6",
    }
    assert not model.optimizer.built


class Lookup(layers.Layer):
    def build(self, shape):
        self.table, self.offsets = (self.add_weight(x, "ones") for x in [(3, 1), (3,)])

    def call(self, tokens):
        return ops.take(self.table, tokens, axis=0)[..., 0] + ops.take(self.offsets, tokens, axis=0)


def test_lazy_holds_for_whatever_a_layer_looks_up():
    model = keras.Sequential([keras.Input((1,), dtype="int32"), Lookup()])
    model.compile(kopt.Adam(0.1, lazy=True), lambda _, output: output)
    tokens = np.array([[0]] + [[1]] * 9)
    model.fit(tokens, tokens, batch_size=1, shuffle=False, verbose=0)
    assert [w.numpy().ravel()[::2].tolist() for w in model.weights] == [pytest.approx([0.9, 1])] * 2

"""The depths that `layer_decay` gives. KerasHub's models are in `test_architectures.py`."""

import itertools
import re

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.catalogue import BACKEND
from support.depths import depths

import kopt


def in_order(model, **settings):
    """The depths of the variables, without repeats."""
    return [depth for depth, _ in itertools.groupby(depths(model, **settings).values())]


def chain(*parts, shape=(5, 4)):
    inputs = x = keras.Input(shape)
    for part in parts:
        x = part(x)
    return keras.Model(inputs, x)


@pytest.mark.parametrize("widths", [(8, 8, 1), (1, 1, 1), (8, 1, 8)])
def test_each_plain_layer_counts_however_thin(widths):
    assert in_order(chain(*map(layers.Dense, widths))) == [2, 1, 0]


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention, self.dense = layers.MultiHeadAttention(2, 2), layers.Dense(4)

    def call(self, x):
        return x + self.dense(self.attention(x, x))


class Encoder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.blocks = [Block(), Block()]

    def call(self, x):
        return self.blocks[1](self.blocks[0](x))


def test_layer_decay_counts_blocks_and_not_norms_and_starts_at_every_head():
    tokens = keras.Input((5,), dtype="int32")
    words, encoder, norm = layers.Embedding(9, 4), Encoder(), layers.LayerNormalization()
    heads = [layers.Dense(2), layers.Dense(2)]
    x = norm(encoder(words(tokens)))
    model = keras.Model(tokens, [head(x) for head in heads])
    heads[1].enable_lora(1)
    optimizer = kopt.SGD(1.0, layer_decay=0.5, groups=[kopt.Group(heads[0].name, rate_scale=3)])
    optimizer.bind(model)
    weights = model.trainable_variables
    for w in weights:
        w.assign(ops.ones(w.shape))
    optimizer.apply([-ops.ones(w.shape) for w in weights], weights)
    found = {id(w): w.numpy().mean() - 1 for w in weights}
    parts = [words, *encoder.blocks, norm, *heads]
    rates = [{found[id(v)] for v in part.trainable_variables} for part in parts]
    assert rates == [{0.125}, {0.25}, {0.5}, {0.5}, {3}, {1}]


class Attention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.query, self.value = layers.Dense(4), layers.Dense(4)

    def call(self, x):
        return ops.softmax(self.query(x) @ ops.swapaxes(x, 1, 2)) @ self.value(x)


class Residual(layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.norm = inner, layers.LayerNormalization()

    def call(self, x):
        return self.norm(x + self.inner(x))


class Chain(layers.Layer):
    def __init__(self, *parts):
        super().__init__()
        self.parts = list(parts)

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


def mlp():
    return keras.Sequential([layers.Dense(8, "relu"), layers.Dense(4)])


class TwoAttentions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.parts = [Attention(), Attention(), mlp()]

    def call(self, x):
        for part in self.parts:
            x = x + part(x)
        return x


class AsModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = layers.MultiHeadAttention(2, 2), mlp()

    def call(self, x):
        x = x + self.attention(x, x)
        return x + self.mlp(x)


def post_norm(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
    return layers.LayerNormalization()(x + mlp()(x))


def pre_norm(x):
    normalized = layers.LayerNormalization()(x)
    x += layers.MultiHeadAttention(2, 2)(normalized, normalized)
    return x + layers.Dense(4)(layers.Dense(8)(layers.LayerNormalization()(x)))


def projected(x):
    return layers.Dense(4)(layers.Dense(8)(x)) + layers.Dense(4)(x)


BLOCKS = {
    "two attentions": TwoAttentions,
    "a model": AsModel,
    "functions, norms after": lambda: post_norm,
    "functions, norms before": lambda: pre_norm,
    "residual parts": lambda: Chain(Residual(Attention()), Residual(Attention()), Residual(mlp())),
    "one branch": lambda: Residual(mlp()),
    "a projection": lambda: projected,
    "no residual": lambda: Chain(layers.Dense(4), layers.Dense(4)),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_block_counts_once_however_it_is_written(kind):
    model = chain(layers.Dense(4), *(BLOCKS[kind]() for _ in range(3)), layers.Dense(1))
    assert in_order(model) == [4, 3, 2, 1, 0]


def test_stacks_within_stacks_are_opened():
    stages = [Chain(TwoAttentions(), TwoAttentions()) for _ in range(2)]
    assert in_order(chain(Chain(*stages), layers.Dense(1))) == [4, 3, 2, 1, 0]


@pytest.mark.skipif(BACKEND != "torch", reason="PyTorch's modules")
@pytest.mark.parametrize("count", [1, 3])
def test_pytorchs_transformer(count):
    from torch import nn

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(9, 4)
            block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            self.encoder = nn.TransformerEncoder(block, count)
            self.head = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))

        def call(self, tokens):
            return self.head(self.encoder(self.words(tokens)))

    model, tokens = Net(), np.ones((2, 3), "int32")
    model(tokens)
    found = depths(model, tokens)
    kinds = {"words": "embedding", "head/1/weight": "output", "norm|bias": "other", "": "hidden"}
    optimizer = kopt.SGD()
    optimizer.bind(model, tokens)
    names = {id(x.variable): x.names[0] for x in kopt.model.layers.members(model).values()}
    for v, role in zip(model.weights, optimizer.roles(model.weights), strict=True):
        name = names[id(v)]
        holder = next(
            x
            for x in ("words", "encoder", "head")
            if any(v is w for w in getattr(model, x).weights)
        )
        own = f"{holder}/{name.split('/', 2)[2]}"
        block = re.search(r"layers/(\d)", own)
        depth = (
            count + 1 - int(block[1])
            if block
            else {"words": count + 2, "head/0": 1, "head/1": 0}[own.rpartition("/")[0]]
        )
        assert (found[name], role.kind) == (
            depth,
            next(x for k, x in kinds.items() if re.search(k, own)),
        )


def by_name(found, pattern):
    """The depths within each of the blocks that the pattern names, from the first on."""
    blocks = {}
    for name, depth in found.items():
        blocks.setdefault(re.search(pattern, name)[0], set()).add(depth)
    return blocks


@pytest.mark.slow
def test_each_of_resnets_sixteen_blocks_has_a_depth():
    model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=2)
    found = by_name(depths(model), r"conv\d_block\d|conv1|predictions")
    assert list(found.values()) == [{depth} for depth in range(17, -1, -1)]


@pytest.mark.slow
def test_so_have_efficientnets_and_the_user_can_name_them():
    model = keras.applications.EfficientNetV2B0(weights=None, input_shape=(32, 32, 3), classes=2)
    pattern = r"stem|block\d[a-z]|top|predictions"
    # The first two blocks have no residual connection, and come before any that has.
    expected = [21, 21, *range(21, -1, -1)]
    assert list(by_name(depths(model), pattern).values()) == [{depth} for depth in expected]
    named = depths(model, layer_decay_blocks=[r"block\d[a-z]"])
    assert list(by_name(named, pattern).values()) == [{depth} for depth in range(23, -1, -1)]


def test_an_implausible_count_is_a_question_that_names_answer(tmp_path):
    parts = [layers.Dense(2, name=f"stage_{1 + i // 4}_{i}") for i in range(44)]
    model = chain(*parts, layers.Dense(1))
    with pytest.raises(ValueError, match=r"would count 44 single layers.*layer_decay_blocks="):
        depths(model)
    assert in_order(model, layer_decay_blocks=[r"stage_\d+"]) == list(range(11, -1, -1))
    assert in_order(model, layer_decay_blocks=["stage_1", "stage_2"]) == [3, 2, 1, 0]
    with pytest.raises(ValueError, match="'stag' is in no path"):
        depths(model, layer_decay_blocks=["stag"])


@pytest.mark.parametrize("make", [kopt.Muon, lambda: kopt.Adam(layer_decay=0.5)])
@pytest.mark.parametrize("is_functional", [True, False])
def test_a_stateful_model_trains_and_its_trace_leaves_no_state(make, is_functional):
    class Own(keras.Model):
        def __init__(self, *parts):
            super().__init__()
            self.parts = list(parts)

        def call(self, x):
            return self.parts[1](self.parts[0](x))

    parts = [layers.LSTM(3, stateful=True, bias_initializer="ones"), layers.Dense(2)]
    x, y = np.ones((4, 5, 2), "float32"), np.ones((4, 2))
    model = keras.Sequential([keras.Input((5, 2), 4), *parts]) if is_functional else Own(*parts)
    model(x)
    parts[0].reset_state()
    assert in_order(model, inputs=x) == [1, 0]
    assert not any(v.numpy().any() for v in parts[0].states)
    model.compile(make(), "mse")
    model.fit(x, y, batch_size=4, verbose=0)
    assert model.optimizer.iterations.numpy() == 1

"""Roles and depths in KerasHub's models, and resuming them. `make oldest` runs these."""

import re

import keras
import numpy as np
import pytest
from support.depths import depths

import kopt

if not keras.__version__.startswith("3.15."):
    pytest.skip("KerasHub 0.32 can't be imported under this Keras", allow_module_level=True)
models = pytest.importorskip("keras_hub").models
pytestmark = pytest.mark.filterwarnings("ignore:.*with a mask attached")

SIZE = {"vocabulary_size": 20, "num_layers": 3, "hidden_dim": 8, "intermediate_dim": 16}
HEADS = {"num_query_heads": 2, "num_key_value_heads": 1}


def bert():
    return models.BertBackbone(num_heads=2, dropout=0.0, **SIZE)


def t5():
    backbone = models.T5Backbone(num_heads=2, key_value_dim=4, **SIZE)
    decoded = backbone(backbone.input)["decoder_sequence_output"]
    return keras.Model(backbone.input, backbone.token_embedding(decoded, reverse=True))


def resnet():
    stacks = [64, 8], [2, 2], [1, 2]
    backbone = models.ResNetBackbone([64], [3], *stacks, "basic_block", image_shape=(16, 16, 3))
    return models.ResNetImageClassifier(backbone, 3)


def efficientnet():
    stacks = {
        "kernel_sizes": [3, 3],
        "num_repeats": [2, 2],
        "input_filters": [8, 16],
        "output_filters": [16, 24],
        "expansion_ratios": [2, 2],
        "squeeze_and_excite_ratios": [0, 0.25],
        "strides": [1, 2],
        "block_types": ["fused", "unfused"],
        "width_coefficients": [1, 1],
        "depth_coefficients": [1, 1],
    }
    settings = {f"stackwise_{name}": x for name, x in stacks.items()}
    backbone = models.EfficientNetBackbone(**settings, input_shape=(16, 16, 3), num_features=32)
    return models.EfficientNetImageClassifier(backbone, 3)


def blocks(pattern, deepest=3, first=0):
    return {pattern.format(first + i): deepest - i for i in range(3)}


# From each architecture's paper. For a variable, the first pattern that its path matches holds.
# The head is at 0, each block is one deeper than the next, and the embeddings are under all. A
# final norm goes with the last block. A table that is also the output matrix is an embedding.
VECTORS = {"(bias|gamma|beta|scale|weight|class_token)$": "other"}
ROLES = VECTORS | {
    "reverse_embeddings|logits|predictions": "output",
    "embeddings$": "embedding",
    "": "hidden",
}
DECODER = {"reverse_embeddings": 0, "embedding": 4} | blocks("_(layer|block)_{}/") | {"norm": 1}
ARCHITECTURES = {
    "bert": (
        lambda: models.BertTextClassifier(bert(), 1),
        {"logits": 0, "pooled": 1, "embedding": 5} | blocks("layer_{}/", 4),
    ),
    "masked bert": (
        lambda: models.BertMaskedLM(bert()),
        {"mlm_head|pooled": 0, "embedding": 4} | blocks("layer_{}/"),
    ),
    "gpt-2": (lambda: models.GPT2CausalLM(models.GPT2Backbone(num_heads=2, **SIZE)), DECODER),
    "llama": (lambda: models.LlamaCausalLM(models.LlamaBackbone(**HEADS, **SIZE)), DECODER),
    "gemma": (
        lambda: models.GemmaCausalLM(models.GemmaBackbone(head_dim=4, **HEADS, **SIZE)),
        DECODER,
    ),
    "mixtral": (
        lambda: models.MixtralCausalLM(models.MixtralBackbone(num_experts=3, **HEADS, **SIZE)),
        DECODER,
    ),
    "t5": (
        t5,
        {"token_embedding": 7, "encoder_output": 4, "decoder_output": 1}
        | blocks("encoder_layer_{}/", 6)
        | blocks("decoder_layer_{}/"),
    ),
    "vit": (
        lambda: models.ViTImageClassifier(models.ViTBackbone((8, 8, 3), 4, 3, 2, 8, 16), 3),
        {"predictions": 0, "patching": 4} | blocks("block_{}/", first=1) | {"ln": 1},
    ),
    "resnet": (
        resnet,
        {f"stack{i // 2}_block{i % 2}": 4 - i for i in range(4)} | {"predictions": 0, "conv1": 5},
    ),
    "efficientnet": (
        efficientnet,
        {
            "predictions": 0,
            "top": 1,
            "block2b": 2,
            "block2a": 3,
            "block1b": 4,
            "block1a": 5,
            "stem": 6,
        },
    ),
}


def first(table, name):
    return next(value for pattern, value in table.items() if re.search(pattern, name))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_variable_has_its_role_and_its_depth(architecture):
    build, expected = ARCHITECTURES[architecture]
    model, optimizer = (
        build(),
        kopt.SGD(weight_decay=1, groups=[kopt.Group(role="vector", weight_decay=0)]),
    )
    found, texts = depths(model), []
    assert found == {name: first(expected, name) for name in found}
    optimizer.bind(model)
    kinds = [role.kind for role in optimizer.roles(model.trainable_variables)]
    assert dict(zip(found, kinds, strict=True)) == {name: first(ROLES, name) for name in found}
    optimizer.summary(print_fn=texts.append)
    decays = [row.split()[4] == "1" for row in texts[0].splitlines()[1:-1]]
    assert decays == [kind != "other" for kind in kinds]


TOKENS = np.random.default_rng(0).integers(20, size=(8, 5))
X = {"token_ids": TOKENS, "segment_ids": 0 * TOKENS, "padding_mask": TOKENS >= 0}


def task(rank=None):
    model = models.BertTextClassifier(bert(), 2, dropout=0.0)
    if rank:
        model.backbone.enable_lora(rank)
    model.compile(kopt.AdamW(0.01, layer_decay=0.8), jit_compile=False)
    return model


def trained(model):
    history = model.fit(X, TOKENS[:, 0] % 2, batch_size=4, epochs=2, shuffle=False, verbose=0)
    return history.history


@pytest.mark.filterwarnings("error:.*(afresh|compile|Skipping variable)")
def test_a_loaded_task_has_its_own_optimizer_and_resumes(tmp_path):
    model = task()
    trained(model)
    model.save(tmp_path / "task.keras")
    loaded = keras.models.load_model(tmp_path / "task.keras")
    assert loaded.optimizer.get_config() == model.optimizer.get_config()
    assert trained(loaded) == trained(model)


def test_a_task_forgets_its_lora_so_kopt_says_how_to_resume_and_that_works(tmp_path):
    model, rebuilt = task(rank=2), task(rank=2)
    trained(model)
    model.save(tmp_path / "task.keras")
    with pytest.warns(UserWarning, match="with any LoRA.*call `load_weights` on the file"):
        keras.models.load_model(tmp_path / "task.keras")
    rebuilt.load_weights(tmp_path / "task.keras")
    assert trained(rebuilt)["loss"] == pytest.approx(trained(model)["loss"], rel=1e-4)

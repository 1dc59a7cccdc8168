"""KerasHub's tasks. They need Keras 3.15, so `make oldest` runs these, on every backend."""

import re
import shlex
import string
from pathlib import Path

import keras
import numpy as np
import pytest
from kopt.experiments import Problem, compare
from kopt.experiments.training import fingerprints
from kopt.experiments.training.trainer import Trainer
from support import lab
from support.lab import BACKEND, QUICK, ROOT, logged, run_trial, strict_json

import kopt

if not keras.__version__.startswith("3.15."):
    pytest.skip("KerasHub 0.32 can't be imported under this Keras", allow_module_level=True)
keras_hub = pytest.importorskip("keras_hub")
models = keras_hub.models

LENGTH, GOOD, BAD = 12, ["good", "great", "fine", "lovely"], ["bad", "awful", "poor", "dull"]
THINGS = ["film", "book", "meal", "song", "trip", "show"]
TEXTS = [f"{mood} {thing}" for thing in THINGS for mood in GOOD + BAD]
LABELS = np.array([text.split()[0] in GOOD for text in TEXTS], "int32")
SIZE = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 16, "dropout": 0.0}


def classifier(on_strings, words=(*GOOD, *BAD, *THINGS)):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    preprocessor = models.DistilBertTextClassifierPreprocessor(
        models.DistilBertTokenizer(vocabulary), sequence_length=LENGTH
    )
    backbone = models.DistilBertBackbone(len(vocabulary), max_sequence_length=LENGTH, **SIZE)
    return models.DistilBertTextClassifier(
        backbone, 2, preprocessor=preprocessor if on_strings else None, dropout=0.0
    )


def language_model(on_strings):
    tokens = ["!", "<|endoftext|>", "Ġ", "oo", *string.ascii_lowercase]
    tokenizer = models.GPT2Tokenizer({x: i for i, x in enumerate(tokens)}, ["o o"])
    preprocessor = models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=LENGTH)
    backbone = models.GPT2Backbone(len(tokens), max_sequence_length=LENGTH, **SIZE)
    return models.GPT2CausalLM(backbone, preprocessor if on_strings else None)


def data_for(task, on_strings):
    raw = (TEXTS, LABELS) if task is classifier else (TEXTS,)
    if on_strings:
        return raw
    return keras.tree.map_structure(keras.ops.convert_to_numpy, task(True).preprocessor(*raw))


TASKS = pytest.mark.parametrize("task", [classifier, language_model])
INPUTS = pytest.mark.parametrize("on_strings", [False, True], ids=["tokens", "strings"])


@TASKS
@INPUTS
def test_a_trial_is_the_tasks_own_fit(task, on_strings):
    data = data_for(task, on_strings)
    problem = Problem(lambda: task(on_strings), data, data, data, batch_size=16)
    trainer = Trainer(problem)
    run_trial(trainer, "adam(learning_rate=0.01)", seed=2, epochs=1)
    assert not trainer.runner.needs_new_model()
    result = run_trial(trainer, "adam(learning_rate=0.01)", epochs=2)

    keras.utils.set_random_seed(1)
    model, rng = task(on_strings), np.random.default_rng(1)
    model.compile(optimizer=kopt.Adam(0.01))
    for epoch in (1, 2):
        order = rng.permutation(len(TEXTS))
        x, y, weights = keras.utils.unpack_x_y_sample_weight(problem.train.take(order, "").data)
        history = model.fit(x, y, batch_size=16, sample_weight=weights, verbose=0).history
        scores = model.evaluate(
            x, y, batch_size=len(TEXTS), sample_weight=weights, verbose=0, return_dict=True
        )
        for name, score in scores.items():
            assert result.curves[f"train_{name}"][epoch] == pytest.approx(history[name][0], 1e-3)
            assert result.curves[f"val_{name}"][epoch] == pytest.approx(score, 1e-3)


@TASKS
def test_a_study_saves_its_winner_and_resumes_by_itself(folder, task, recwarn):
    data = data_for(task, on_strings=True)
    problem = Problem(lambda: task(True), data if task is classifier else TEXTS, name="tiny")
    options = QUICK | {"trials": 1, "seeds": 1, "epochs": 1}
    result = compare(problem, "muon(learning_rate=0.02)", **options, save="won.keras")
    assert not result.errors and result.current["contender"].startswith("your Adam")
    validation = problem.splits(1).validation.data
    saved = keras.models.load_model(result.saved).evaluate(*validation, verbose=0)
    assert saved[0] == pytest.approx(result.rows[0]["val_loss"], rel=1e-3)
    runs = len(logged())
    compare(problem, "muon(learning_rate=0.02)", **options)
    assert len(logged()) == runs and not [x for x in recwarn if "afresh" in str(x.message)]


def test_another_vocabulary_is_another_problem():
    def identity(*words):
        problem = Problem(lambda: classifier(True, words), (TEXTS, LABELS))
        return fingerprints.of_problem(Trainer(problem))

    assert identity("good", "bad") != identity("bad", "good")


def test_batch_statistics_are_measured_on_preprocessed_images():
    def build():
        stack = {"stackwise_num_filters": [64], "stackwise_num_blocks": [1]}
        backbone = models.ResNetBackbone(
            [64], [3], **stack, stackwise_num_strides=[1], block_type="basic_block"
        )
        converter = keras_hub.layers.ResNetImageConverter(scale=1 / 255)
        return models.ResNetImageClassifier(
            backbone, 2, models.ResNetImageClassifierPreprocessor(converter)
        )

    images = np.random.default_rng(0).uniform(0, 255, (len(LABELS), 8, 8, 3))
    data = images, LABELS
    trainer = Trainer(Problem(build, data, data, data, batch_size=len(LABELS)))
    curves = run_trial(trainer, "schedulefreeadamw(learning_rate=1e-9)", epochs=1).curves
    # With one batch and still weights, its own statistics give the loss that training saw.
    assert curves["val_loss"][1] == pytest.approx(curves["train_loss"][1], rel=1e-3)


@pytest.mark.skipif(BACKEND != "torch", reason="One is enough, and PyTorch compiles nothing")
@pytest.mark.slow
def test_the_manuals_pretrained_classifier_is_compared(folder):
    page = (ROOT / "docs" / "your-problem.md").read_text()
    Path("reviews.py").write_text(re.search(r"# reviews.py\n(.*?)```", page, re.DOTALL)[1])
    command = shlex.split(re.search(r"kopt (compare reviews.py.*)", page)[1])
    result = strict_json(lab.kopt(*command, "--json").stdout)
    # Only a model that knew the validation texts' words before can tell their mood.
    assert result["leaderboard"][0]["val_sparse_categorical_accuracy"] > 0.9


@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
def test_a_mixture_of_experts_needs_no_help(family):
    size = {"vocabulary_size": 16, "num_layers": 2, "hidden_dim": 8, "intermediate_dim": 12}
    size |= {"num_query_heads": 2, "num_key_value_heads": 1, "num_experts": 4, "top_k": 2}
    if family == "Qwen3Moe":
        size |= {"moe_intermediate_dim": 6, "head_dim": 4}
    model = getattr(models, f"{family}CausalLM")(getattr(models, f"{family}Backbone")(**size))
    model.compile(kopt.Muon(0.01))
    tokens = np.random.default_rng(0).integers(16, size=(8, 6), dtype="int32")
    inputs = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    first, *_, last = model.fit(inputs, tokens, epochs=4, verbose=0).history["loss"]
    found = {rule for path, rule in model.optimizer.routing().items() if "/expert_" in path}
    assert found == {"muon 4x8x12", "muon 4x12x8" if family == "Mixtral" else "muon 4x6x8"}
    assert last < first

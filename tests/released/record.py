"""Freezes what the installed kopt stores, for later releases to open. Run it at a release:

cd tests && python -m released.record 0.1.0
"""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
from keras import layers

import kopt

HERE = Path(__file__).parent
TOKENS = np.random.default_rng(0).integers(12, size=(24, 3))
TARGETS = np.random.default_rng(1).normal(size=(24, 2)).astype("float32") / 4
COMPARE = ["compare", "diabetes", "-osgd", "-oadam(beta_2=0.99)", "-osgd(learning_rate=1e20)"]
COMPARE += ["--trials=3", "--seeds=3", "--epochs=2", "--json"]


def network():
    """Three equal biases, which get stacked, a kernel of three axes, and two heads."""
    tokens = keras.Input((3,), dtype="int32")
    x = layers.Embedding(12, 4, name="words")(tokens)
    x = layers.EinsumDense("btd,ndh->btnh", (3, 2, 2), name="heads")(x)
    x = layers.Flatten()(x)
    for i in range(3):
        x = layers.Dense(4, "tanh", name=f"hidden_{i}")(x)
    heads = [layers.Dense(2, name=name)(x) for name in ("first", "second")]
    return keras.Model(tokens, heads)


def busy():
    """Saved between the two batches of an update."""
    return kopt.AdamW(
        keras.optimizers.schedules.ExponentialDecay(0.02, 1, 0.8),
        exclude_from_weight_decay=["bias"],
        gradient_accumulation_steps=2,
        global_clipnorm=1.0,
        use_ema=True,
        ema_momentum=0.5,
    )


def mixed(optimizer):
    return kopt.LossScaleOptimizer(optimizer, initial_scale=64.0, dynamic_growth_steps=2)


# name: optimizer, dtype policy
CASES = {
    "adam": (lambda: kopt.Adam(0.02), "float32"),
    "amsgrad-lazy": (lambda: kopt.Adam(0.02, amsgrad=True, lazy=True), "float32"),
    "no-state": (lambda: kopt.SGD(0.1), "float32"),
    "optional-state": (lambda: kopt.RMSprop(0.01, momentum=0.5, centered=True), "float32"),
    "factored": (lambda: kopt.Adafactor(0.1, min_dim_size_to_factor=2), "float32"),
    "adan": (lambda: kopt.Adan(0.02), "float32"),
    "ftrl": (lambda: kopt.Ftrl(0.3), "float32"),
    "muon": (lambda: kopt.Muon(0.02), "float32"),
    "soap": (lambda: kopt.SOAP(0.02, epsilon=1e-3), "float32"),
    "shampoo": (
        lambda: kopt.Shampoo(0.02, matrix_epsilon=0.01, precondition_frequency=2),
        "float32",
    ),
    "shared": (lambda: kopt.Prodigy(d0=0.01), "float32"),
    "schedule-free": (lambda: kopt.ScheduleFreeAdamW(0.02), "float32"),
    "wrapped": (lambda: kopt.Lookahead(kopt.Adam(0.02, cautious=True), sync_period=2), "float32"),
    "mid-update": (busy, "float32"),
    "bfloat16": (lambda: kopt.Momentum(0.1), "bfloat16"),
    "keras-loss-scale": (lambda: kopt.Momentum(0.1), "mixed_float16"),
    "kopt-loss-scale": (lambda: mixed(kopt.Momentum(0.1)), "mixed_float16"),
    "untrained": (lambda: kopt.Adam(0.02), "float32"),
}


@contextlib.contextmanager
def policy(name):
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def train(model):
    """Three more batches, and all weights after them."""
    hooks = [kopt.AveragedWeights()]
    model.fit(TOKENS, [TARGETS, -TARGETS], 8, shuffle=False, verbose=0, callbacks=hooks)
    return weights_of(model)


def weights_of(model):
    return np.concatenate([np.ravel(w).astype("float32") for w in model.get_weights()])


def record_models():
    for name, (optimizer, dtype) in CASES.items():
        keras.utils.set_random_seed(0)
        with policy(dtype):
            model = network()
            model.compile(optimizer(), ["mse", "mse"])
            if name != "untrained":
                train(model)
            model.save(f"{name}.keras")
            np.save(f"{name}.npy", train(model))


def record_store():
    command = [Path(sys.executable).with_name("kopt"), *COMPARE]
    Path("leaderboard.json").write_text(
        json.dumps(json.loads(subprocess.check_output(command)) | {"report": None}, indent=1)
    )
    # The store holds the folder of its artifacts, which must not be this machine's.
    with contextlib.closing(sqlite3.connect("mlflow.db", isolation_level=None)) as database:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            moved = f"UPDATE {table} SET {column} = replace({column}, ?, '/moved/project')"
            database.execute(moved, [str(Path.cwd())])
        database.execute("VACUUM")


if __name__ == "__main__":
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record_models()
        record_store()
        with zipfile.ZipFile(HERE / f"{sys.argv[1]}.zip", "w", zipfile.ZIP_LZMA) as archive:
            for file in sorted(Path().iterdir()):
                if file.suffix in (".keras", ".npy", ".json", ".db"):
                    archive.write(file)

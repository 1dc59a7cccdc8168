"""Freezes what the installed kopt stores, for later releases to open. Run it at a release:

cd tests && python -m released.record 0.2.0
"""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pandas as pd
from keras import layers

import kopt

HERE = Path(__file__).parent
RELEASES = {path.stem: path for path in sorted(HERE.glob("*.zip"))}
TOKENS = np.random.default_rng(0).integers(12, size=(24, 3))
TARGETS = np.random.default_rng(1).normal(size=(24, 2)).astype("float32") / 4
COMPARE = ["compare", "diabetes", "-osgd", "-oadam(beta_2=0.99)", "-osgd(learning_rate=1e20)"]
COMPARE += ["--trials=3", "--seeds=3", "--epochs=2", "--json"]
COMPARE_TABLE = ["compare", "houses.csv", "--target=price", "-oadam", "-omuon", *COMPARE[-4:]]
TABLE_TARGETS = ["price", "large", "grade"]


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


def wide():
    """Matrices large enough for small state: three of one shape, a turned pair, and experts."""
    tokens = keras.Input((3,), dtype="int32")
    x = layers.Embedding(12, 32, name="words")(tokens)
    x = layers.EinsumDense("bed,edf->bef", (3, 12), name="experts")(x)
    x = layers.Flatten()(x)
    for i, width in enumerate((32, 32, 32, 32, 36)):
        x = layers.Dense(width, "tanh", name=f"hidden_{i}")(x)
    x = layers.LayerNormalization(name="norm")(x)
    heads = [layers.Dense(2, name=name)(x) for name in ("first", "second")]
    return keras.Model(tokens, heads)


def grouped():
    groups = [
        kopt.Group("hidden_[01]", rate_scale=0.1, beta_1=0.5),
        kopt.Group("bias", weight_decay=0),
    ]
    return kopt.AdamW(0.02, weight_decay=0.5, groups=groups)


def routed():
    routes = keras.optimizers.OptimizerMap(kopt.Adam(0.02), {"hidden_.*": kopt.Momentum(0.1)})
    return keras.optimizers.MultiOptimizer(routes)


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


class Case(NamedTuple):
    optimizer: Callable
    policy: str = "float32"
    network: Callable = network
    losses: tuple = ("mse", "mse")


def shampoo(**settings):
    return kopt.Shampoo(0.02, matrix_epsilon=0.01, precondition_frequency=2, **settings)


CASES = {
    "adam": Case(lambda: kopt.Adam(0.02)),
    "amsgrad-lazy": Case(lambda: kopt.Adam(0.02, amsgrad=True, lazy=True)),
    "no-state": Case(lambda: kopt.SGD(0.1)),
    "optional-state": Case(lambda: kopt.RMSprop(0.01, momentum=0.5, centered=True)),
    "factored": Case(lambda: kopt.Adafactor(0.1, min_dim_size_to_factor=2)),
    "adan": Case(lambda: kopt.Adan(0.02)),
    "ftrl": Case(lambda: kopt.Ftrl(0.3)),
    "muon": Case(lambda: kopt.Muon(0.02)),
    "soap": Case(lambda: kopt.SOAP(0.02, epsilon=1e-3)),
    "shampoo": Case(shampoo),
    "shared": Case(lambda: kopt.Prodigy(d0=0.01)),
    "schedule-free": Case(lambda: kopt.ScheduleFreeAdamW(0.02)),
    "wrapped": Case(lambda: kopt.Lookahead(kopt.Adam(0.02, cautious=True), sync_period=2)),
    "mid-update": Case(busy),
    "bfloat16": Case(lambda: kopt.Momentum(0.1), "bfloat16"),
    "keras-loss-scale": Case(lambda: kopt.Momentum(0.1), "mixed_float16"),
    "kopt-loss-scale": Case(lambda: mixed(kopt.Momentum(0.1)), "mixed_float16"),
    "untrained": Case(lambda: kopt.Adam(0.02)),
    "groups": Case(grouped),
    "layer-decay": Case(lambda: kopt.Adam(0.02, layer_decay=0.5)),
    "skipping": Case(lambda: kopt.Adam(0.02, skip_nonfinite=True)),
    "fitted-schedule": Case(lambda: kopt.Adam(kopt.schedules.WarmupCosine(0.02))),
    "missed-gradients": Case(lambda: kopt.Adam(0.02), losses=("mse", None)),
    "multi": Case(routed),
    "int8-state": Case(lambda: kopt.Adam(0.01, epsilon=1e-3, state_dtype="int8"), network=wide),
    "bfloat16-state": Case(lambda: kopt.Momentum(0.02, state_dtype="bfloat16"), network=wide),
    "muon-matrices": Case(lambda: kopt.Muon(0.01), network=wide),
    "soap-matrices": Case(lambda: kopt.SOAP(0.01, epsilon=1e-1), network=wide),
    "shampoo-matrices": Case(lambda: shampoo(epsilon=1e-1), network=wide),
}
OTHERS = ["AdaBelief", "Adadelta", "Adagrad", "Adamax", "AdEMAMix", "ADOPT", "DebiasedMomentum"]
OTHERS += ["Lamb", "LARS", "Lion", "Nadam", "RAdam", "ScheduleFreeSGD", "Yogi"]
RATES = {"Adadelta": 1.0, "LARS": 5.0}
CASES |= {x.lower(): Case(lambda x=x: getattr(kopt, x)(RATES.get(x, 0.02))) for x in OTHERS}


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
    for name, case in CASES.items():
        keras.utils.set_random_seed(0)
        with policy(case.policy):
            model = case.network()
            model.compile(case.optimizer(), list(case.losses))
            if name != "untrained":
                train(model)
            model.save(f"{name}.keras")
            np.save(f"{name}.npy", train(model))


def run(*arguments):
    return subprocess.check_output([Path(sys.executable).with_name("kopt"), *arguments], text=True)


def table(rows, seed):
    """A column of each kind, with missing values, and a target for each task."""
    rng = np.random.default_rng(seed)
    size, city = rng.lognormal(4, 0.5, rows), rng.choice(["Oslo", "Lima", "Pune"], rows)
    day = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(900, size=rows), "D")
    return pd.DataFrame(
        {
            "size": np.where(rng.random(rows) < 0.1, np.nan, size.round(1)),
            "rooms": rng.integers(1, 6, rows),
            "share": [f"{x}%" for x in rng.integers(100, size=rows)],
            "city": city,
            "day": day,
            "price": (size * np.where(city == "Oslo", 30, 10) + rng.normal(0, 50, rows)).round(),
            "large": np.where(size > 55, "yes", "no"),
            "grade": np.array(["low", "middle", "high"])[np.digitize(size, [45, 70])],
        }
    )


def record_tables():
    table(12, seed=1).drop(columns=TABLE_TARGETS).to_csv("rows.csv", index=False)
    table(300, seed=0).to_csv("houses.csv", index=False)
    for target in TABLE_TARGETS:
        others = [f"--drop={x}" for x in TABLE_TARGETS if x != target]
        options = [f"--target={target}", *others, "--epochs=5", f"--save=table-{target}.keras"]
        run("train", "houses.csv", *options)
        Path(f"table-{target}.csv").write_text(run("predict", f"table-{target}.keras", "rows.csv"))


def record_store():
    reports = {"houses.json": COMPARE_TABLE, "leaderboard.json": COMPARE}
    for file, command in reports.items():
        Path(file).write_text(json.dumps(json.loads(run(*command)) | {"report": None}, indent=1))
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
        record_tables()
        record_store()
        with zipfile.ZipFile(HERE / f"{sys.argv[1]}.zip", "w", zipfile.ZIP_LZMA) as archive:
            for file in sorted(Path().iterdir()):
                if file.suffix in (".keras", ".npy", ".json", ".csv", ".db"):
                    archive.write(file)

"""PyTorch's `ModelParallel`, in two processes that run this file."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import distribution, layers

import kopt

X = np.random.default_rng(0).normal(size=(32, 64)).astype("float32")
OPTIMIZERS = (
    lambda: kopt.Adam(state_dtype="int8"),
    lambda: kopt.Adam(state_dtype="bfloat16"),
    lambda: kopt.Muon(state_dtype="int8"),
    kopt.ScheduleFreeAdamW,
)


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="PyTorch's sharding")
def test_sharded_weights_train_as_whole_ones_do(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, tmp_path, rank],
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        for process in processes:
            errors = process.communicate(timeout=300)[1]
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()


def trained(optimizer, folder):
    keras.utils.set_random_seed(0)
    parts = [layers.Dense(64, "tanh", name=name) for name in ("by_columns", "by_rows")]
    model = keras.Sequential([keras.Input((64,)), *parts, layers.Dense(2)])
    model.compile(optimizer(), "mse")
    start = np.concatenate([w.ravel() for w in model.get_weights()])
    for _ in range(2):
        model.fit(X, X[:, :2], batch_size=8, verbose=0, shuffle=False)
        model.save_weights(folder / f"{os.getpid()}.weights.h5")
        model.load_weights(folder / f"{os.getpid()}.weights.h5")
    return np.concatenate([w.ravel() for w in model.get_weights()]) - start


def main(folder, rank):
    import torch

    expected = [trained(x, folder) for x in OPTIMIZERS]
    meeting, patience = (folder / "meeting").as_uri(), datetime.timedelta(minutes=2)
    torch.distributed.init_process_group("gloo", meeting, patience, 2, rank)
    layout = distribution.LayoutMap(
        distribution.DeviceMesh((1, 2), ["batch", "model"], ["cpu:0", "cpu:1"])
    )
    layout[".*by_columns/kernel"], layout[".*by_rows/kernel"] = (None, "model"), ("model", None)
    with distribution.ModelParallel(
        layout_map=layout, batch_dim_name="batch", auto_shard_dataset=False
    ).scope():
        for optimizer, whole in zip(OPTIMIZERS, expected, strict=True):
            gap = np.linalg.norm(trained(optimizer, folder) - whole) / np.linalg.norm(whole)
            assert gap < 0.02, (gap, optimizer().get_config())


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

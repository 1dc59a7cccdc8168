import gzip
import random

import numpy as np
import pytest
from kopt.experiments import KoptError
from kopt.experiments.api import loading
from kopt.experiments.problems.builtin import mnist1d


@pytest.mark.parametrize("name", ["digits", "breast-cancer", "diabetes"])
def test_bundled_data_are_scaled_by_the_training_split_alone(name):
    problem = loading.load(name)
    train, test = problem.train.data[0], problem.test.data[0]
    assert (train.mean(), train.std()) == pytest.approx((0, 1), abs=1e-4)
    assert abs(test.mean()) > 1e-4
    assert np.isfinite(problem.build_model().test_on_batch(*problem.validation.data)).all()


def test_sparse_features_range_from_frequent_to_rare():
    counts = np.bincount(loading.load("sparse").train.data[0].ravel())
    assert counts.max() > 3000 and np.median(counts) < 6


def test_mnist1d_is_cached_leaves_the_generators_alone_and_has_the_published_sizes(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = random.getstate(), np.random.get_state()[1].tolist()
    made = mnist1d.arrays()
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    monkeypatch.delattr("mnist1d.data.make_dataset")
    assert np.array_equal(mnist1d.arrays()["x"], made["x"]) and made["x"].shape == (4000, 40)
    assert [mnist1d.build(kind).count_params() for kind in ("linear", "mlp", "cnn")] == [
        410,
        15_210,
        5_210,
    ]
    problem = loading.load("MNIST1D-Transformer")
    assert problem.build_model()(problem.test.data[0][:3]).shape == (3, 10)


def test_fashion_mnist_is_read_from_idx_files(tmp_path):
    rng = np.random.default_rng(0)
    for part, opener, suffix in (("train", gzip.open, ".gz"), ("t10k", open, "")):
        for kind, array in (
            ("images-idx3", rng.integers(256, size=(40, 28, 28))),
            ("labels-idx1", np.arange(40) % 10),
        ):
            with opener(tmp_path / f"{part}-{kind}-ubyte{suffix}", "wb") as file:
                file.write(
                    np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
                    + array.astype("uint8").tobytes()
                )
    for name in ("fashion-mlp", "fashion-cnn"):
        problem = loading.load(name, tmp_path)
        assert problem.test.data[1].tolist() == [*range(10)] * 4
        assert problem.build_model()(problem.train.data[0]).shape == (34, 10)
    cut = tmp_path / "t10k-images-idx3-ubyte"
    cut.write_bytes(cut.read_bytes()[:-5])
    with pytest.raises(KoptError, match="not a whole Fashion-MNIST IDX file"):
        loading.load("fashion-mlp", tmp_path)
    with pytest.raises(KoptError, match="has neither"):
        loading.load("fashion-mlp", tmp_path / "nowhere")

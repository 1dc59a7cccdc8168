"""What stands in for LAPACK and for full precision on a GPU, against NumPy in float64."""

import numpy as np
import pytest
from keras import ops
from support.catalogue import BACKEND, tensorflow_only

from kopt.backend import algebra
from kopt.rules import roots

jax_only = pytest.mark.skipif(BACKEND != "jax", reason="a JAX feature")


def factors(n, seed=0):
    """A stack of the kinds that training gives, each with a largest entry of 1 or 0."""
    rng = np.random.default_rng(seed)
    full, thin, basis = rng.normal(size=(n, 2 * n)), rng.random((n, 2)), rotation(n, seed)
    thin[: n // 4] = 0
    spectra = [np.arange(1.0, n + 1) ** -3, np.resize([1, 0.5, 0.1, 0], n)]
    found = [full @ full.T, thin @ thin.T, np.ones((n, n)), np.eye(n), np.zeros((n, n))]
    found += [(basis * values) @ basis.T for values in spectra]
    return np.array([x / (np.abs(x).max() or 1) for x in found], "float32")


def rotation(n, seed):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(n, n)))[0]


def exact_root(x, degree, ridge):
    values, vectors = np.linalg.eigh(x.astype("float64"))
    values = np.maximum(values, 0) / np.maximum(values[..., -1:], 1e-30) + ridge
    return (vectors * values[..., None, :] ** (-1 / degree)) @ vectors.mT


def root_by_products(x, degree, ridge):
    x, ridge = (ops.convert_to_tensor(y, "float32") for y in (x, ridge))
    return ops.convert_to_numpy(roots.by_products(x, degree, ridge))


@pytest.mark.parametrize(("degree", "ridge", "allowed"), [(4, 1e-6, 0.02), (2, 1e-2, 2e-4)])
def test_products_alone_give_the_inverse_root(degree, ridge, allowed):
    expected = exact_root(factors(48), degree, ridge)
    gaps = np.abs(root_by_products(factors(48), degree, ridge) - expected).max((1, 2))
    assert np.all(gaps < allowed * np.abs(expected).max((1, 2)))


def test_a_negative_eigenvalue_raises_the_ridge_of_its_own_matrix_only():
    basis = rotation(6, 1)
    good, bad = ((basis * [1, 0.5, 0.1, 0.01, 1e-3, x]) @ basis.T for x in (1e-4, -3e-5))
    found = root_by_products(np.array([good, bad]), 4, 1e-6)
    np.testing.assert_allclose(found[0], exact_root(good, 4, 1e-6), atol=0.02)
    np.testing.assert_allclose(np.linalg.eigvalsh(found[1])[-1], (1e-4 - 3e-5) ** -0.25, rtol=0.01)


def assert_orthonormal(q):
    assert np.abs(q.mT @ q - np.eye(q.shape[-1])).max() < 2e-5


@jax_only
def test_cholesky_gives_the_q_of_any_product_without_the_slow_way(monkeypatch):
    from kopt.backend import jax_algebra

    monkeypatch.setattr(jax_algebra, "_qr", lambda x: x * np.nan)
    bases = np.linalg.eigh(factors(48) + 0.01 * factors(48, seed=1)[0])[1][..., ::-1]
    x = factors(48) @ bases
    q = np.asarray(jax_algebra.cholesky_qr(ops.convert_to_tensor(x), bases))
    assert_orthonormal(q)
    assert np.abs(np.tril(q.mT @ x, -1)).max() < 2e-5


@jax_only
def test_where_cholesky_fails_qr_takes_over():
    from kopt.backend.jax_algebra import cholesky_qr

    x = ops.convert_to_tensor(factors(8))
    assert_orthonormal(np.asarray(cholesky_qr(x, near=0 * x)))


@jax_only
def test_lapack_never_gets_a_batch_since_several_at_once_can_hang():
    import jax

    x = ops.convert_to_tensor(factors(8))
    text = jax.jit(lambda x: (algebra.eigh(x), algebra.orthonormal(x, x))).lower(x).as_text()
    calls = [line for line in text.splitlines() if "@lapack" in line]
    assert len(calls) == 3 and not any("7x8x8" in line for line in calls)


@tensorflow_only
def test_under_xla_large_matrices_get_their_eigenvectors_from_products():
    import tensorflow as tf

    x, eigh = factors(80), tf.function(algebra.eigh, jit_compile=True, autograph=False)
    values, vectors = (y.numpy() for y in eigh(x))
    assert "SelfAdjointEig" not in str(eigh.get_concrete_function(x).graph.as_graph_def())
    assert_orthonormal(vectors)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(x.astype("float64")), atol=2e-4)
    np.testing.assert_allclose(x @ vectors, vectors * values[:, None], atol=1e-4)


@tensorflow_only
def test_products_stay_precise_where_a_gpu_would_round_them(monkeypatch):
    import tensorflow as tf

    from kopt.backend import tensorflow_algebra

    exact, (a, b) = tf.matmul, np.random.default_rng(0).normal(size=(2, 30, 30)).astype("float32")
    # Half precision has the ten bits of TensorFloat-32.
    monkeypatch.setattr(
        tf, "matmul", lambda *xs: exact(*(tf.cast(tf.cast(x, "half"), "float32") for x in xs))
    )

    def error():
        return np.abs(algebra.matmul(tf.constant(a), tf.constant(b)) - a @ b).max()

    assert error() > 1e-3
    monkeypatch.setattr(tensorflow_algebra, "has_gpu", lambda: True)
    assert error() < 3e-5


@pytest.mark.skipif(BACKEND != "torch", reason="a PyTorch feature")
def test_a_tensorfloat32_product_leaves_pytorchs_setting_alone():
    import torch

    from kopt.backend.torch.algebra import tensorfloat32_matmul

    x, before = torch.tensor(factors(4)), torch.backends.cuda.matmul.fp32_precision
    assert torch.allclose(tensorfloat32_matmul(x, x.mT), x @ x.mT)
    assert torch.backends.cuda.matmul.fp32_precision == before

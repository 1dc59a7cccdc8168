"""Whether the matrix rules learn as well with a GPU's arithmetic, imitated on a CPU:

    KERAS_BACKEND=jax python benchmarks/precision.py [SEEDS [STEPS]]

A small transformer learns the bytes of Python's language reference.
"""

import contextlib
import sys
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import jax
import keras
import numpy as np
from jax import lax
from matrices import Size, compiled

import kopt
from kopt.backend import jax_algebra

SIZE = Size(width=64, words=256, batch=(16, 32), blocks=2)
RATES = {kopt.Muon: 0.01, kopt.SOAP: 0.005, kopt.Shampoo: 0.005}
TEXT = np.frombuffer("".join(topics.values()).encode(), "uint8").astype("int32")


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Take the branches for a GPU, and round the factors of a TensorFloat-32 product."""
    product, cholesky_qr = jax_algebra.product, jax_algebra.cholesky_qr

    def rounded(a: Any, b: Any, dtype: str) -> Any:
        if dtype == "tensorfloat32":
            a, b = (lax.reduce_precision(x, 8, 10) for x in (a, b))
        return product(a, b, dtype)

    def in_turn(x: Any, near: Any) -> Any:
        return (
            lax.map(lambda pair: cholesky_qr(*pair), (x, near))
            if x.ndim > 2
            else cholesky_qr(x, near)
        )

    with (
        mock.patch.object(lax, "platform_dependent", lambda *xs, cpu, default: default(*xs)),
        mock.patch.multiple(jax_algebra, product=rounded, cholesky_qr=in_turn),
    ):
        yield


def examples(text: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    windows = np.lib.stride_tricks.sliding_window_view(text, SIZE.batch[1] + 1)
    chosen = windows[np.random.default_rng(seed).integers(len(windows), size=count)]
    return chosen[:, :-1], chosen[:, 1:]


def final_loss(kind: type, seed: int, steps: int) -> float:
    jax.clear_caches()
    keras.utils.set_random_seed(seed)
    model = compiled(SIZE, kind(kopt.schedules.WarmupCosine(RATES[kind])))
    train, held_out = np.split(TEXT, [len(TEXT) * 9 // 10])
    model.fit(*examples(train, steps * SIZE.batch[0], seed), SIZE.batch[0], verbose=0)
    return model.evaluate(*examples(held_out, 2048, 0), 256, verbose=0)


def main(seeds: int = 4, steps: int = 2000) -> None:
    for kind in RATES:
        on_cpu = np.array([final_loss(kind, seed, steps) for seed in range(seeds)])
        with as_on_a_gpu():
            on_gpu = np.array([final_loss(kind, seed, steps) for seed in range(seeds)])
        gaps = on_gpu / on_cpu - 1
        change = f"{gaps.mean():+.1%} ±{gaps.std(ddof=1) / seeds**0.5:.1%}"
        print(
            f"| {kind.__name__} | {on_cpu.mean():.3f} | {on_gpu.mean():.3f} | {change} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""This machine's NVIDIA cards: sharing them among processes, and noticing that they are idle."""

import os
import subprocess

_REMEDIES = {
    "tensorflow": "Install kopt with its `cuda` extra, as in `pip install '.[cuda]'`.",
    "jax": "Install JAX with CUDA, as in `pip install 'jax[cuda12]'`.",
    "torch": "Install a build of PyTorch with CUDA.",
}


def share_gpus() -> None:
    """Call it before the backend starts, or that takes all of the memory. Workers inherit it."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _installed() -> list[str]:
    """The cards' names, from the driver, which knows of cards that a backend can't use."""
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.strip().splitlines()


def visible() -> list[str]:
    """The cards that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(number) for number in range(len(_installed()))]
    return [x for x in map(str.strip, chosen.split(",")) if x not in ("", "-1")]


def unused(backend: str) -> str | None:
    """For a backend that trains on the CPU: what to say if there is a card."""
    if not ((cards := _installed()) and visible()):
        return None
    advice = _REMEDIES.get(backend, "")
    return f"This machine has a GPU ({cards[0]}), but {backend} can't use it. {advice}".strip()

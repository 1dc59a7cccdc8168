"""LoRA's adapters, which Keras's files don't keep.

Keras adds the product A B to the kernel when it saves a layer, and loads A and B as zeros. Then
neither has a gradient. So an optimizer saves them with its state, and puts them back. That never
changes what the model computes.
"""

import itertools
import warnings
from collections.abc import Mapping, Sequence

import keras
import numpy as np
from keras import ops

from ..backend import Variable, dtype_of
from ..backend.keras_internals import identity, lora_base
from .layers import Member, members

PREFIX, _ALPHA = "adapter.", ".alpha"


def _pairs(variables: Sequence[Variable], trained: Sequence[Variable]) -> list[list[Variable]]:
    keys = {*map(identity, trained)}
    return [
        [a, b]
        for a, b in itertools.pairwise(variables)
        if _is_adapter(a) and a.name.endswith("_a") and keys & {identity(a), identity(b)}
    ]


def _is_adapter(variable: Variable) -> bool:
    return variable.name.startswith(("lora_kernel_", "lora_embeddings_"))


def _members(model: keras.Model | None, trained: Sequence[Variable]) -> dict[int, Member]:
    return members(model) if model is not None and any(map(_is_adapter, trained)) else {}


def _name(member: Member) -> str:
    return PREFIX + member.address.replace("/", ".")


def matrices(model: keras.Model | None, trained: Sequence[Variable]) -> dict[str, Variable]:
    """By their names in a file."""
    known = _members(model, trained)
    pairs = _pairs([x.variable for x in known.values()], trained)
    return {_name(known[identity(v)]): v for pair in pairs for v in pair}


def alphas(model: keras.Model | None, trained: Sequence[Variable]) -> dict[str, np.ndarray]:
    known = _members(model, trained)
    firsts = [known[identity(a)] for a, _ in _pairs([x.variable for x in known.values()], trained)]
    return {_name(x) + _ALPHA: np.array(x.layer.lora_alpha) for x in firsts}


def restore_alphas(
    model: keras.Model | None, trained: Sequence[Variable], saved: Mapping[str, np.ndarray]
) -> None:
    """For a model that has just been loaded. Keras 3.15 forgets the `lora_alpha` of some layers."""
    for member in _members(model, trained).values():
        if (alpha := saved.get(_name(member) + _ALPHA)) is not None:
            member.layer.lora_alpha = alpha.item()


def revive(
    model: keras.Model | None, trained: Sequence[Variable], saved: Mapping[str, np.ndarray]
) -> None:
    """Give each pair of zeros its saved values, or else a new start."""
    known, restarted = _members(model, trained), 0
    for seed, (a, b) in enumerate(_pairs([x.variable for x in known.values()] or trained, trained)):
        if ops.any(ops.not_equal(a, 0)) or ops.any(ops.not_equal(b, 0)):
            continue
        if not (known and _take_apart(known[identity(a)], known[identity(b)], saved)):
            a.assign(keras.initializers.HeUniform(seed)(a.shape, dtype_of(a)))
            restarted += 1
    if restarted:
        warnings.warn(
            f"{restarted} LoRA adapters were all zeros, and couldn't have learned: Keras merges "
            "them into their kernels when it saves. They start again from the merged kernels, so "
            "the model predicts the same, but training doesn't go on exactly as it would have.",
            stacklevel=1,
        )


def _take_apart(a: Member, b: Member, saved: Mapping[str, np.ndarray]) -> bool:
    """A quantized or 16-bit kernel can't be, since the merge has been rounded."""
    base, layer = lora_base(a.layer), a.layer
    shapes = [np.shape(saved.get(_name(x), ())) == tuple(x.variable.shape) for x in (a, b)]
    if not all(shapes) or layer.quantization_mode or dtype_of(base) not in ("float32", "float64"):
        return False
    first, second = saved[_name(a)], saved[_name(b)]
    base.assign(ops.convert_to_numpy(base) - layer.lora_alpha / layer.lora_rank * (first @ second))
    a.variable.assign(first)
    b.variable.assign(second)
    return True

"""All that differs between TensorFlow, JAX and PyTorch, and all use of private Keras names."""

import importlib

import keras

from . import base
from .base import Graph, Rows, Shape, Tensor, Tensors, Variable, dtype_of, working_dtype  # noqa: F401

name: str = keras.backend.backend()
_module = name if name in ("tensorflow", "jax", "torch") else "base"
_adapter: base.Adapter = importlib.import_module(f".{_module}", __name__).ADAPTER

arithmetic: base.Arithmetic = _adapter
algebra: base.Algebra = _adapter
storage: base.Storage = _adapter
stepping: base.Stepping = _adapter
sparsity: base.Sparsity = _adapter
replicas: base.Replicas = _adapter
sharding: base.Sharding = _adapter
tracing: base.Tracing = _adapter

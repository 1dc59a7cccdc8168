"""All that differs between TensorFlow, JAX and PyTorch, and all use of private Keras names."""

import importlib

import keras

from .base import Backend, Graph, Rows, Tensor, Variable, dtype_of, working_dtype

__all__ = ["Graph", "Rows", "Tensor", "Variable", "backend", "dtype_of", "working_dtype"]

_name = keras.backend.backend()
_module = _name if _name in ("tensorflow", "jax", "torch") else "base"
backend: Backend = importlib.import_module(f".{_module}", __name__).BACKEND

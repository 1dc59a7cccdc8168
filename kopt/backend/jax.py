import functools
from collections.abc import Callable

import jax

from .base import Backend, Function


class Jax(Backend):
    # JAX compiles the whole step at once, and shards each variable's state like the variable.
    pays_per_variable = False

    def in_place(self, function: Function, fuse: bool = True) -> Function:
        # A GPU's default of ten-bit products would swamp a preconditioner's small eigenvalues.
        return super().in_place(jax.jit(jax.default_matmul_precision("highest")(function)))

    def side_channel(self) -> tuple[Function, Callable[[], float]]:
        send, read = super().side_channel()
        return functools.partial(jax.debug.callback, send), read


BACKEND = Jax()

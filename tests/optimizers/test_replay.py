"""On PyTorch, a recorded kernel gives what the rule gives op by op."""

import math
from unittest import mock

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from support.catalogue import BACKEND, NAMES, make

import kopt
from kopt.engine.buckets import WEIGHTS
from kopt.rules import State, lerp, over_root, zeros
from kopt.testing import harness

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="only PyTorch replays")

OPERATIONS = [
    lambda x, y, c: x + y,
    lambda x, y, c: x - c * y,
    lambda x, y, c: -c * x,
    lambda x, y, c: c - x,
    lambda x, y, c: x + c,
    lambda x, y, c: ops.tanh(x * y),
    lambda x, y, c: lerp(x, y, c),
    lambda x, y, c: x / (1 + c),
    lambda x, y, c: over_root(x, c * y * y, 1 + c),
    lambda x, y, c: ops.where(c > 0.4, x, y),
    lambda x, y, c: ops.maximum(x, ops.abs(y)),
    lambda x, y, c: ops.zeros_like(x),
    lambda x, y, c: ops.transpose(x),
    lambda x, y, c: x - ops.mean(y),
    lambda x, y, c: x,
]


def run(optimizer, mode, shapes=((4, 4), (3, 3), (4, 4)), steps=3, is_recordable=True):
    """It also checks who did the work, since a fallback to the rule would give the same result."""
    from kopt.backend.torch.program import Program

    replayed, replay = [], Program.run

    def count(program, slots, tensors):
        replayed.extend(w.numel() for w in tensors[WEIGHTS])
        replay(program, slots, tensors)

    weights = [keras.Variable(harness.sixty_fourths(i, *x)) for i, x in enumerate(shapes)]
    step = harness.stepper(optimizer, weights, mode)
    for number in range(steps):
        grads = [harness.sixty_fourths(number + 9, *x) for x in shapes]
        given = [ops.convert_to_tensor(g.copy()) for g in grads]
        with mock.patch.object(Program, "run", count):
            step(given)
        assert all(map(np.array_equal, map(ops.convert_to_numpy, given), grads))
    should_replay = is_recordable and mode == "fused"
    assert sum(replayed) == (steps * sum(map(math.prod, shapes)) if should_replay else 0)
    return np.concatenate([v.numpy().ravel() for v in [*weights, *optimizer.variables]])


@pytest.mark.parametrize("name", NAMES)
def test_every_algorithm_is_replayed(name):
    run(make(name), "fused", steps=12)


def test_a_recording_serves_later_steps():
    optimizer = kopt.Adam()
    with mock.patch.object(optimizer, "rule", wraps=optimizer.rule) as rule:
        run(optimizer, "fused", steps=12)
    assert 1 <= rule.call_count <= 2


@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), *[st.integers(0, 99)] * 3), max_size=8),
    st.tuples(*[st.integers(0, 99)] * 3),
)
def test_any_rule(program, outputs):
    class Drawn(kopt.Optimizer):
        def init(self, w, h):
            return zeros(w, "a", "b")

        def rule(self, g, w, state, h):
            values = [g, w, state.a, state.b]
            # Some of them are 0 or 1 in the first step only.
            scalars = [h.learning_rate, (h.t - 1) / 4, 1 / h.t, h.weight_decay, h.t * 1e-12]
            for operation, x, y, c in program:
                values.append(
                    operation(values[x % len(values)], values[y % len(values)], scalars[c % 5])
                )
            step, a, b = (values[-1 - i % len(values)] for i in outputs)
            return step, State(a=a, b=b)

    np.testing.assert_allclose(run(Drawn(0.75), "fused"), run(Drawn(0.75), "eager"), 1e-4, 1e-5)


def test_large_tensors_are_stepped_in_pieces():
    shapes = ((700, 500), (5,), (300_000,), (400, 400), (400, 400))
    found, expected = (run(kopt.AdamW(0.1), mode, shapes) for mode in ("fused", "eager"))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_rule_that_decides_by_a_tensor_runs_as_written():
    class Decides(kopt.Optimizer):
        def rule(self, g, w, state, h):
            return ops.cond(ops.sum(g) > 0, lambda: g, lambda: -2 * g), state

    assert np.array_equal(run(Decides(), "fused", is_recordable=False), run(Decides(), "eager"))


def test_the_weights_may_be_their_own_gradient():
    def after(copy):
        w, optimizer = keras.Variable(np.ones(3, "float32")), kopt.Adan(0.1)
        for _ in range(3):
            optimizer.apply([copy(w.value.detach())], [w])
        return w.numpy()

    assert np.array_equal(after(lambda x: x), after(ops.copy))


def test_a_step_compiles_as_one_graph():
    import torch

    def after(compile):
        weights, optimizer = harness.variables()[:3], kopt.Adam(0.1)
        optimizer.build(weights)
        step = compile(optimizer.apply)
        for number in range(3):
            step(harness.gradients(weights, number), weights)
        return harness.values(weights)

    compiled = after(lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))
    harness.assert_same("compiled", compiled, after(lambda f: f))

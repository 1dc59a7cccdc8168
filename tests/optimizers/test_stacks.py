"""Matrices of one shape step as one stack, and end where each would by itself."""

import re
from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.catalogue import BACKEND

import kopt
from kopt.backend import algebra
from kopt.engine import grouping
from kopt.engine.buckets import Stack
from kopt.testing import harness

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")
jax_only = pytest.mark.skipif(BACKEND != "jax", reason="only JAX lowers for another device")
KINDS = pytest.mark.parametrize("kind", [kopt.Muon, kopt.SOAP, kopt.Shampoo])
SHAPES = [(32, 32)] * 3 + [(2, 6, 6)] * 2 + [(7,)]


def variables(shapes=SHAPES, dtype="float32"):
    weights = [
        keras.Variable(harness.sixty_fourths(i, *x), dtype=dtype) for i, x in enumerate(shapes)
    ]
    for w in weights:
        if len(w.shape) == 3:
            kopt.set_role(w, "hidden", input_axes=[2], batch_axes=[0])
    return weights


def train(optimizer, weights, steps=range(6)):
    """The second matrix starts late and pauses, so its refreshes are out of step."""
    step = harness.stepper(optimizer, weights, "fused")
    for t in steps:
        rng = np.random.default_rng(t)
        grads = [ops.convert_to_tensor(rng.normal(size=w.shape), w.dtype) for w in weights]
        step([None if i == 1 and t in (0, 4) else g for i, g in enumerate(grads)])
    return np.concatenate([np.ravel(x) for x in harness.values(weights).values()])


def stacks(optimizer):
    return [x.positions for x in optimizer.state.engine.memory.buckets if isinstance(x, Stack)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: kopt.Muon(0.01, weight_decay=0.1), "float32"),
        (lambda: kopt.SOAP(precondition_frequency=2), "float32"),
        slow(lambda: kopt.Shampoo(0.01, precondition_frequency=2, block_size=12), "float32"),
        slow(lambda: kopt.SOAP(precondition_frequency=2, state_dtype="int8"), "float32"),
        slow(lambda: kopt.Muon(0.01, gradient_accumulation_steps=2), "bfloat16"),
        slow(lambda: kopt.Lookahead(kopt.Muon(0.01, cautious=True), sync_period=2), "float32"),
    ],
)
def test_a_stack_steps_and_saves_as_its_variables_do_alone(make, dtype, monkeypatch):
    stacked, alone, resumed, store = make(), make(), make(), {}
    weights = variables(dtype=dtype)
    train(stacked, weights, range(3))
    assert stacks(stacked) == [[0, 1, 2], [3, 4]]
    stacked.save_own_variables(store)
    copies = variables(dtype=dtype)
    for copy, w in zip(copies, weights, strict=True):
        copy.assign(w)

    monkeypatch.setattr(grouping, "STACK_LIMIT", 1)
    expected = train(alone, variables(dtype=dtype))
    resumed.build(copies)
    resumed.load_own_variables(store)
    assert stacks(alone) == stacks(resumed) == []
    tolerance = 8e-3 if dtype == "bfloat16" else 5e-4 if stacked.state_dtype == "int8" else 1e-4
    for optimizer, own in ((stacked, weights), (resumed, copies)):
        np.testing.assert_allclose(train(optimizer, own, range(3, 6)), expected, atol=tolerance)


def test_shampoo_trains_alike_with_the_roots_that_a_gpu_takes(monkeypatch):
    def moved():
        weights = variables([(8, 8)] * 2)
        optimizer = kopt.Shampoo(0.01, precondition_frequency=2, matrix_epsilon=1e-3)
        step = harness.stepper(optimizer, weights, "fused")
        for t in range(5):
            step([ops.convert_to_tensor(harness.sixty_fourths(t + i, 8, 8)) for i in (9, 19)])
        return np.array([w.numpy() for w in weights])

    expected = moved()
    monkeypatch.setattr(algebra, "factorize", lambda x, by_lapack, by_products: by_products(x))
    np.testing.assert_allclose(moved(), expected, atol=1e-5)


def test_stacks_in_several_turns_step_alike(monkeypatch):
    shapes = [(8, 8)] * 7
    expected = train(kopt.Muon(0.01), variables(shapes), range(2))
    monkeypatch.setattr(grouping, "STACK_LIMIT", 3 * 64)
    optimizer = kopt.Muon(0.01)
    np.testing.assert_allclose(train(optimizer, variables(shapes), range(2)), expected, atol=1e-6)
    assert stacks(optimizer) == [[0, 1, 2], [3, 4, 5]]


def test_the_limit_counts_a_factor_that_is_larger_than_its_matrix(monkeypatch):
    monkeypatch.setattr(grouping, "STACK_LIMIT", 2 * 40 * 40)
    optimizer = kopt.SOAP()
    optimizer.build(variables([(40, 2)] * 4))
    assert stacks(optimizer) == [[0, 1], [2, 3]]


def deep(blocks):
    parts = [layers.Dense(8, use_bias=False) for _ in range(blocks)]
    return keras.Sequential([keras.Input((8,)), *parts, layers.Dense(1)])


def test_each_variable_of_a_stack_has_its_own_depth_and_line_in_the_summary():
    model, lines = deep(3), []
    model.compile(kopt.Muon(0.1, layer_decay=0.5), "mse")
    before, gradient = model.get_weights(), ops.convert_to_tensor(harness.sixty_fourths(0, 8, 8))
    model.optimizer.apply([gradient] * 3, model.weights[:3])
    moved = [np.linalg.norm(a - b) for a, b in zip(model.get_weights(), before, strict=True)]
    np.testing.assert_allclose(np.divide(moved[:3], moved[2]), [0.25, 0.5, 1], rtol=1e-4)
    model.optimizer.summary(print_fn=lines.append)
    assert stacks(model.optimizer) == [[0, 1, 2]] and lines[0].count("256 B") == 3


def test_a_rule_or_wrapper_that_has_not_declared_it_gets_no_stack():
    class Normalized(kopt.Muon):
        def rule(self, g, w, state, h):
            return g / kopt.rules.norm(g), state

    class Wrapper(kopt.Optimizer):
        def __init__(self):
            super().__init__()
            self.wrap(kopt.Muon(), {}, {})

        def as_rule(self):
            return replace(self.optimizer.as_rule(), elementwise=False)

    class Tuned(kopt.Muon):
        momentum = kopt.number(0.5)

    for kind, expected in ((Normalized, []), (Wrapper, []), (Tuned, [[0, 1]])):
        optimizer = kind()
        optimizer.build(variables([(4, 4)] * 2))
        assert stacks(optimizer) == expected


def traced(optimizer, weights):
    import jax

    optimizer.build(weights)
    values, state = [w.value for w in weights], [v.value for v in optimizer.variables]
    return jax.jit(optimizer.stateless_apply, donate_argnums=(0, 2)).trace(state, values, values)


def heavy_operations(optimizer, blocks):
    """How many products and factorizations one step has."""
    weights = variables([(8, 8), (8, 8), (8, 24), (24, 8)] * blocks)
    if BACKEND == "jax":
        text = traced(optimizer, weights).lower().compiler_ir("hlo").as_hlo_text()
        # Each call counts, though equal calls share their function's text.
        return len(re.findall(r" (dot|custom-call|call)\(", text))
    grads = [ops.ones(w.shape) for w in weights]
    optimizer.build(weights)
    if BACKEND == "tensorflow":
        step = harness.native().function(lambda: optimizer.apply(grads, weights), jit_compile=True)
        return len(
            re.findall(r" (dot|custom-call|call)\(", step.experimental_get_compiler_ir()("hlo"))
        )
    optimizer.apply(grads, weights)
    with harness.native().profiler.profile() as profile:
        optimizer.apply(grads, weights)
    return sum(x.name in ("aten::mm", "aten::bmm") for x in profile.events())


@pytest.mark.parametrize("kind", [kopt.Muon, slow(kopt.SOAP), slow(kopt.Shampoo)])
def test_a_deeper_model_has_no_more_products(kind):
    assert heavy_operations(kind(), 16) == heavy_operations(kind(), 2) > 0


@jax_only
@KINDS
def test_the_memory_of_a_step_does_not_grow_with_the_stacks(kind, monkeypatch):
    monkeypatch.setattr(grouping, "STACK_LIMIT", 8 * 64 * 64)
    programs = (traced(kind(), variables([(64, 64)] * n)).lower().compile() for n in (16, 64))
    few, many = (x.memory_analysis().temp_size_in_bytes for x in programs)
    assert many < 1.7 * few


def products(optimizer, platform):
    """The precision and the first factor's type, of each product in the program for a device."""
    program = traced(optimizer, variables([(8, 16)] * 5)).lower(lowering_platforms=(platform,))
    pattern = r"dot_general.*precision = \[(\w+),.*: \(tensor<(\w+)>"
    return set(re.findall(pattern, program.as_text())), program.as_text()


@jax_only
def test_muon_multiplies_stacks_in_bfloat16_on_a_gpu_only():
    on_gpu, on_cpu = (products(kopt.Muon(), x)[0] for x in ("cuda", "cpu"))
    assert on_gpu == {("DEFAULT", "5x8x16xbf16"), ("DEFAULT", "5x8x8xbf16")}
    assert on_cpu == {("HIGHEST", "5x8x16xf32"), ("HIGHEST", "5x8x8xf32")}
    assert products(kopt.Muon(matmul_dtype="float32"), "cuda")[0] == on_cpu
    assert products(kopt.Muon(matmul_dtype="bfloat16"), "cpu")[0] == on_gpu


@jax_only
@pytest.mark.parametrize(
    ("kind", "has", "lacks"),
    [(kopt.SOAP, "triangular_solve", "lapack"), (kopt.Shampoo, "while", "solver")],
)
def test_on_a_gpu_only_the_refresh_multiplies_in_full(kind, has, lacks):
    found, text = products(kind(), "cuda")
    assert all(shape.startswith("5x") for _, shape in found)
    assert {precision for precision, shape in found if "8x16" in shape} == {"HIGH"}
    assert "HIGHEST" in dict(found) and has in text and lacks not in text


@KINDS
def test_bfloat16_products_change_the_steps_a_little(kind):
    start = np.concatenate([w.numpy().ravel() for w in variables(SHAPES[:3])])
    paths = (
        train(
            kind(matmul_dtype=x, **({} if kind is kopt.Muon else {"precondition_frequency": 3})),
            variables(SHAPES[:3]),
            range(4),
        )
        for x in ("auto", "bfloat16")
    )
    full, low = (x - start for x in paths)
    assert (
        1e-4
        < np.linalg.norm(low - full) / np.linalg.norm(full)
        < (0.5 if kind is kopt.SOAP else 0.05)
    )

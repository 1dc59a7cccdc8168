"""Seeded property tests of patterns and of saved state."""

import json
import re
from types import SimpleNamespace

import keras
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.catalogue import NAMES, make

from kopt.model import selection
from kopt.testing.harness import op_by_op

NAME = st.text("ab_.+(1", min_size=1, max_size=3)
PATHS = st.lists(st.lists(NAME, min_size=1, max_size=3).map("/".join), min_size=1, max_size=6)


@given(PATHS, st.data())
def test_each_variable_has_a_pattern_of_its_own_that_survives_json(paths, data):
    position = data.draw(st.integers(0, len(paths) - 1))
    variables = [SimpleNamespace(path=path) for path in paths]
    (pattern,) = json.loads(json.dumps(selection.patterns_for([variables[position]], variables)))
    assert selection.matches(pattern, [[x] for x in paths]) == {position}


@given(st.lists(NAME, min_size=1, max_size=6), st.data())
def test_a_layers_name_selects_that_layer_and_none_whose_name_merely_contains_it(layers, data):
    chosen, paths = data.draw(st.sampled_from(layers)), [f"model/{x}/weight" for x in layers]
    expected = {i for i, layer in enumerate(layers) if layer == chosen}
    assert selection.matches(re.escape(chosen), [[x] for x in paths]) == expected


SHAPES = st.lists(
    st.sampled_from([(), (0,), (3,), (3,), (3,), (2, 3), (2, 2, 2)]), min_size=1, max_size=6
)
OPTIONS = st.fixed_dictionaries(
    {}, optional={"use_ema": st.just(True), "gradient_accumulation_steps": st.just(2)}
)


@settings(max_examples=25)
@given(
    st.sampled_from(NAMES), OPTIONS, SHAPES, st.sampled_from(["float32", "bfloat16"]), st.booleans()
)
def test_saved_state_comes_back_whole(name, options, shapes, dtype, built_first):
    rng, store = np.random.default_rng(0), {}
    weights = [keras.Variable(rng.normal(size=shape), dtype=dtype) for shape in shapes]
    source, target = make(name, **options), make(name, **options)
    with op_by_op():
        for _ in range(3):
            source.apply([rng.normal(size=shape) for shape in shapes], weights)
    source.save_own_variables(store)
    if built_first:
        target.build(weights)
    target.load_own_variables(store)
    target.build(weights)
    for ours, theirs in zip(target.variables, source.variables, strict=True):
        assert np.array_equal(ours.numpy(), theirs.numpy()), ours.path

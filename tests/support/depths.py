import math

import kopt
from kopt.backend.keras_internals import identity
from kopt.model.layers import members


def depths(model, inputs=None, **settings):
    """By each trainable variable's path through the model, from the rates that `summary` shows."""
    optimizer, texts = kopt.SGD(1.0, layer_decay=0.5, **settings), []
    optimizer.bind(model, inputs)
    optimizer.summary(print_fn=texts.append)
    rates = [float(row.split()[3]) for row in texts[0].splitlines()[1:-1]]
    known = members(model)
    names = [known[identity(v)].names[0] for v in model.trainable_variables]
    return {name: round(-math.log2(rate)) for name, rate in zip(names, rates, strict=True)}

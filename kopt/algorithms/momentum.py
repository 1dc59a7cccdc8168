from ..rules.fields import FRACTION, number
from .sgd import SGD


class Momentum(SGD):
    """Heavy-ball momentum (Polyak, 1964), or Nesterov's (Sutskever et al., 2013).

        v = γ v + η g
        θ = θ - v            with `nesterov`: θ = θ - (γ v + η g)

    The rate is inside v, so a change of rate acts on new gradients only.
    """

    momentum: float = number(0.9, FRACTION, neutral=0.0)

    rate_range = (3e-4, 1.0)

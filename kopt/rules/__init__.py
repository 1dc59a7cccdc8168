"""What a rule is, and what it is written with: state, hyperparameters and a little algebra."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from keras import ops

from ..backend import Tensor, Variable, algebra
from ..backend.base import FULL, Precision


class State(dict[str, Tensor]):
    """Named tensors: `State(m=m, v=v).m`."""

    def __getattr__(self, name: str) -> Tensor:
        if name not in self:
            raise AttributeError(f"The state has no `{name}`, only {sorted(self)}.")
        return self[name]


Update: TypeAlias = tuple[Tensor, State]
"""What a rule returns: the step to subtract from the weights, and the new state."""


class Hyperparameters:
    """What a rule knows besides its variable. Every number is a tensor of the rule's dtype.

    Attributes:
        learning_rate: The current rate. Each declared `number` is here too, or None if it is off.
        rate_scale: What groups and `layer_decay` have multiplied that rate by.
        weight_decay: The decay of this variable; 0 if it is excluded.
        decays: Whether this variable takes weight decay at all.
        t: The number of this update of this variable, from 1.
        integer_t: The same as an int32.
        plan: What the optimizer's `plan` chose for this variable.
        shared: The state that belongs to all variables together.
        precision: That of `matmul`.

    Args:
        numbers: The attributes that are numbers, by name. The base class makes this object.
        count: `t` as an integer.
    """

    precision: Precision = FULL

    def __init__(
        self, numbers: dict[str, Any], count: Tensor, plan: Hashable, decays: bool, shared: State
    ):
        for name, value in numbers.items():
            setattr(self, name, value)
        self.integer_t = count
        self.plan: Any = plan
        self.decays = decays
        self.shared = shared

    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(f"No hyperparameter `{name}`. Declare it with `kopt.number(...)`.")

    def every(self, period: Tensor, after: int = 0) -> Tensor:
        """Whether t - after is a multiple of the period."""
        return ops.equal((self.integer_t - after) % ops.cast(period, "int32"), 0)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """a @ b, at the precision that `matmul_dtype` chooses, or else in full."""
        return algebra.matmul(a, b, self.precision)


Constraint: TypeAlias = Callable[[Tensor], Tensor]
Step: TypeAlias = Callable[[Tensor, Tensor, State, Hyperparameters], Update]


@dataclass(frozen=True)
class Rule:
    """An algorithm as a value: the methods and attributes that `Optimizer` describes.

    A wrapper is a function from a rule to a rule. It replaces what it changes, and keeps the rest.

    Attributes:
        linear: Whether the step is the gradient times a number. Then a sparse gradient's
            repeated rows needn't be summed first.
    """

    init: Callable[[Tensor, Hyperparameters], State]
    step: Step
    decay_step: Callable[[Tensor, Hyperparameters], Tensor]
    plan: Callable[[Sequence[Variable]], Sequence[Hashable]]
    init_shared: Callable[[Hyperparameters], State]
    measure: Callable[[Tensor, Tensor, State, Hyperparameters], State]
    share: Callable[[State, Hyperparameters], State]
    to_average: Step
    to_training: Step
    constrain: Callable[[Constraint, Tensor, State, Hyperparameters], Update] | None
    elementwise: bool
    packable: bool
    stackable: bool
    factorizes: bool
    rests_without_gradient: bool
    applies_weight_decay: bool
    keeps_average: bool
    precise_state: Collection[str]
    squared_state: Collection[str]
    largest_gradient: float | None
    lazy: bool
    linear: bool = False

    @classmethod
    def of(cls, optimizer: Any, lazy: bool) -> "Rule":
        """From the optimizer's members of the same names. Its `rule` is the `step`."""
        names = cls.__annotations__.keys() - {"step", "lazy", "linear"}
        return cls(step=optimizer.rule, lazy=lazy, **{x: getattr(optimizer, x) for x in names})


def decayed(rule: Rule) -> Rule:
    """The rule with decoupled weight decay, unless it has its own."""

    def step(g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        step, state = rule.step(g, w, state, h)
        return step + rule.decay_step(w, h) if h.decays else step, state

    own = rule.applies_weight_decay
    return rule if own else replace(rule, step=step, applies_weight_decay=True)


def lerp(new: Tensor, old: Tensor, beta: Tensor) -> Tensor:
    """A running average: β old + (1 - β) new."""
    return beta * old + (1 - beta) * new


def one_minus_power(beta: Tensor, t: Tensor) -> Tensor:
    """1 - βᵗ, without the cancellation that costs float32 three digits when β is 0.999."""
    return -ops.expm1(t * ops.log(beta))


def debias(average: Tensor, beta: Tensor, t: Tensor) -> Tensor:
    """Undo a running average's start at 0: average / (1 - βᵗ)."""
    return average * (1 / one_minus_power(beta, t))


def nesterov_average(g: Tensor, m: Tensor, beta: Tensor, t: Tensor) -> Tensor:
    """The debiased average m, looking one step ahead (Dozat, 2016)."""
    return lerp(debias(g, beta, t), debias(m, beta, t + 1), beta)


def ratio(x: Tensor, y: Tensor, floor: Tensor = None) -> Tensor:
    """x / y, and 0 where y is 0. If y has a positive `floor`, PyTorch skips the check."""
    # First, since the check makes PyTorch apply a factor of y that the quotient can take along.
    quotient = x / y
    is_zero = ops.equal(y, 0) if floor is None else ops.equal(floor, 0) & ops.equal(y, 0)
    return ops.where(is_zero, ops.zeros_like(x), quotient)


def over_root(x: Tensor, v: Tensor, epsilon: Tensor, in_root: bool = False) -> Tensor:
    """x / (√v + ε), or x / √(v + ε)."""
    root = ops.sqrt(v + epsilon) if in_root else ops.sqrt(v) + epsilon
    return ratio(x, root, floor=epsilon)


def moments(g: Tensor, state: State, beta_1: Tensor, beta_2: Tensor) -> State:
    """Adam's running averages after the gradient g: m of g, and v of g²."""
    return State(m=lerp(g, state.m, beta_1), v=lerp(g * g, state.v, beta_2))


def adam_direction(
    m: Tensor, v: Tensor, beta_1: Tensor, beta_2: Tensor, h: Hyperparameters, in_root: bool = False
) -> Tensor:
    """m̂ / (√v̂ + ε), or m̂ / √(v̂ + ε), where x̂ = x / (1 - βᵗ) and ε is `h.epsilon`."""
    return over_root(debias(m, beta_1, h.t), debias(v, beta_2, h.t), h.epsilon, in_root)


def norm(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """√Σ x², over all axes, or over these `axes`, which are kept."""
    return ops.sqrt(ops.sum(x * x, axes, keepdims=axes is not None))


def wide_norm(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """`norm`, also where x² would overflow or vanish. It takes a second pass over x."""
    largest = ops.maximum(ops.max(ops.abs(x), axes, keepdims=axes is not None), 1e-30)
    # Dividing by a power of two changes no digit.
    scale = ops.power(2 * ops.ones_like(largest), ops.floor(ops.log2(largest)) - 1)
    return scale * norm(x / scale, axes)


def rms(x: Tensor) -> Tensor:
    """√mean(x²)."""
    return ops.sqrt(ops.mean(x * x))


def zeros(w: Tensor, *names: str) -> State:
    """State under these `names` that starts at 0, in the shape of `w`."""
    return State({name: ops.zeros_like(w) for name in names})

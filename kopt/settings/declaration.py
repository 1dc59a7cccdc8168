"""The arguments of an optimizer's constructor, and those that all optimizers take."""

import inspect
import math
from dataclasses import dataclass

from ..rules.fields import POSITIVE, Field, choice, flag, number, patterns, size
from .groups import group_list


@dataclass(frozen=True)
class Declaration:
    """An optimizer class's fields. `positional` are those that may follow the rate unnamed."""

    fields: dict[str, Field]
    default_rate: float = 0.001
    positional: tuple[str, ...] = ()

    def extended(self, own: dict[str, Field], keyword_only: bool) -> "Declaration":
        """For a subclass that declares these fields. They come before the inherited ones."""
        rate = own["learning_rate"].default if "learning_rate" in own else self.default_rate
        own = {name: field for name, field in own.items() if name != "learning_rate"}
        positional = self.positional if keyword_only else (*own, *self.positional)
        inherited = {name: field for name, field in self.fields.items() if name not in own}
        return Declaration(own | inherited, rate, tuple(dict.fromkeys(positional)))

    def signature(self) -> inspect.Signature:
        parameter = inspect.Parameter
        named = {name: field.default for name, field in self.fields.items()} | {"name": None}
        first = {"learning_rate": self.default_rate} | {x: named.pop(x) for x in self.positional}
        return inspect.Signature(
            [parameter(k, parameter.POSITIONAL_OR_KEYWORD, default=x) for k, x in first.items()]
            + [parameter(k, parameter.KEYWORD_ONLY, default=x) for k, x in named.items()]
        )


COMMON = Declaration(
    {
        "weight_decay": number(None, neutral=0.0, fixed_at="never"),
        "exclude_from_weight_decay": patterns(),
        "groups": group_list(),
        "layer_decay": number(None, "(0, 1]", neutral=1.0),
        "layer_decay_blocks": patterns(),
        "state_dtype": choice("float32", "bfloat16", "int8"),
        "skip_nonfinite": flag(False),
        "clipnorm": number(None, POSITIVE, neutral=math.inf, fixed_at="step"),
        "clipvalue": number(None, POSITIVE, neutral=math.inf, fixed_at="step"),
        "global_clipnorm": number(None, POSITIVE, neutral=math.inf, fixed_at="step", shared=True),
        "use_ema": flag(False),
        "ema_momentum": number(0.99, "[0, 1]"),
        "ema_overwrite_frequency": number(None, "[1, inf)", whole=True, fixed_at="step"),
        "loss_scale_factor": number(None, POSITIVE, neutral=1.0, fixed_at="step", shared=True),
        "gradient_accumulation_steps": size(None, minimum=2),
        "fuse": flag(True),
    }
)

# An optimizer's docstring gets these for the arguments that it doesn't describe itself.
DESCRIPTIONS = """
    learning_rate: A number, a schedule from `kopt.schedules` or Keras, or a function without
        arguments. η in the equations.
    beta_1: How much of the running average of the gradient remains after each update.
    beta_2: How much of the running average of the squared gradient remains after each update.
    epsilon: A small number that keeps a denominator from 0.
    epsilon_in_root: Whether to divide by √(v + ε) instead of √v + ε.
    momentum: How much of the last step carries over into the next.
    nesterov: Whether the momentum looks one step ahead.
    matmul_dtype: The precision of the matrix products: "float32", "tensorfloat32" or "bfloat16".
        "auto" is float32 on a CPU, and on a GPU the lowest at which this rule learns as well.
    lazy: Whether to leave an embedding's rows, and their state, alone while they have no
        gradient.
    weight_decay: Each update also takes about learning_rate × weight_decay of each weight. λ
        in the equations.
    exclude_from_weight_decay: Patterns for the variables or layers that don't decay, such as
        `["bias", "gamma"]`.
    groups: Each `kopt.Group` gives other hyperparameters to the variables that it selects.
    layer_decay: Multiply the rate by this once for each block between a variable and the
        model's outputs.
    layer_decay_blocks: Regular expressions that name the blocks, where kopt can't tell them. The
        variables whose paths have the same match are one block.
    state_dtype: "bfloat16" halves the state of large tensors, and "int8" quarters it.
    skip_nonfinite: Whether to skip a step whose gradient has a NaN or an infinity.
        `skipped_steps` counts them.
    clipnorm: Scale each variable's gradient down to at most this norm.
    clipvalue: Clip each number in a gradient to plus or minus this.
    global_clipnorm: Scale all gradients down together to at most this norm.
    use_ema: Whether to keep a running average of the weights, which `fit` leaves in the model.
    ema_momentum: How much of that average remains after each update.
    ema_overwrite_frequency: Set the weights to that average once in this many updates.
    loss_scale_factor: Multiply the loss by this, and divide the gradients by it.
    gradient_accumulation_steps: Make one update from the mean gradient of this many batches.
    fuse: Whether to merge the rule's operations: by XLA on TensorFlow, wherever Keras would
        allow that, and by replaying a recording of them on PyTorch.
    name: The prefix of the optimizer's variables.
"""

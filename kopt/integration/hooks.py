"""Telling kopt's optimizers about their model and their training.

Keras has no hook for that, so importing kopt wraps `compile`, `fit`, `train_on_batch`, the
saving and loading of `compile`'s arguments, and the constructor of `LossScaleOptimizer`. The
wrappers change nothing for a model unless its optimizer is kopt's or has kopt's options.
"""

import collections
import contextlib
import copy
import functools
import inspect
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from ..backend import keras_internals as internals
from ..optimizer import Optimizer
from . import wrappers
from .averaging import AveragedWeights, needs_averaged_weights, swap_weights
from .callbacks import ScheduleFitter, Warner
from .inputs import epoch_lengths, input_batches
from .options import refresh_from_now_on, refreshes_batch_norm

Method = Callable[..., Any]
_REFRESHES = "kopt_refresh_batch_norm"
"""It stands beside an optimizer's config, where Keras without kopt ignores it."""
_compiled_with: "weakref.WeakKeyDictionary[keras.Model, dict[str, Any]]" = (
    weakref.WeakKeyDictionary()
)


def chosen_optimizer(model: keras.Model) -> keras.Optimizer | None:
    """None if `compile` was given no optimizer, and used Keras's default."""
    return model.optimizer if _compiled_with.get(model, {}).get("has_optimizer", True) else None


def refuses_xla(model: keras.Model) -> bool:
    """Whether `compile` was given `jit_compile=False`. On a CPU, Keras's default looks the same."""
    return _compiled_with.get(model, {}).get("jit_compile") is False


def _bind(model: keras.Model) -> list[Optimizer]:
    """The optimizer of a model within it stays bound to that one."""
    for optimizer in wrappers.own_optimizers(model):
        optimizer.bind(model)
    return wrappers.optimizers_of(model)


@contextlib.contextmanager
def _offering(optimizers: list[Optimizer], data: Any, batch_size: int) -> Iterator[None]:
    """Let the optimizers look at one batch while they are built, unless `bind` gave them one."""
    bindings = [x.binding for x in optimizers if not x.built and x.binding.example is None]
    for binding in bindings:
        binding.example = lambda: next(input_batches(data, batch_size))
    try:
        yield
    finally:
        for binding in bindings:
            binding.example = None


def _wrap_compile(original: Method) -> Method:
    @functools.wraps(original)
    def compile(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        given = model.optimizer
        arguments = inspect.signature(original).bind(model, *args, **kwargs).arguments
        has_optimizer, jit_compile = "optimizer" in arguments, arguments.get("jit_compile")
        _compiled_with[model] = {"has_optimizer": has_optimizer, "jit_compile": jit_compile}
        if _bind(model) and wrappers.within(given, model.trainable_variables):
            ours = wrappers.with_kopts_wrappers(given)
            vars(model).update({name: ours for name, x in vars(model).items() if x is given})
            # Keras would save the optimizer without the wrapper that `compile` gave it.
            internals.record_optimizer(model, ours)
        return result

    return compile


def _wrap_get_compile_config(original: Method) -> Method:
    @functools.wraps(original)
    def get_compile_config(model: keras.Model) -> Any:
        config = original(model)
        if config and refreshes_batch_norm(model.optimizer):
            config["optimizer"][_REFRESHES] = True
        return config

    return get_compile_config


def _wrap_compile_from_config(original: Method) -> Method:
    @functools.wraps(original)
    def compile_from_config(model: keras.Model, config: dict[str, Any]) -> None:
        saved = config["optimizer"] if isinstance(config.get("optimizer"), dict) else {}
        kind = keras.saving.get_registered_object(saved.get("registered_name") or "")
        is_ours = isinstance(kind, type) and issubclass(kind, (Optimizer, wrappers.Wrapper))
        if is_ours and model.compiled and type(model).compile is not keras.Model.compile:
            _compile_again(model, config)
        else:
            original(model, config)
        if saved.get(_REFRESHES) and getattr(model, "optimizer", None):
            refresh_from_now_on(model.optimizer)

    return compile_from_config


def _compile_again(model: keras.Model, config: dict[str, Any]) -> None:
    """Keras would leave a model such as KerasHub's tasks as its constructor has compiled it.

    The config holds what the model's own `compile` passed on to Keras's, so Keras's takes it.
    """
    try:
        arguments = keras.saving.deserialize_keras_object(config)
    except (TypeError, ValueError) as error:
        warnings.warn(
            f"{model.name} has its default optimizer in place of the saved one. To resume, "
            f"`compile` it as you did then, and call `load_weights` on the file. Cause: {error}",
            stacklevel=1,
        )
        return
    keras.Model.compile(model, **arguments)
    if model.built:
        model.optimizer.build(model.trainable_variables)


def _build_if_loaded(model: keras.Model) -> None:
    """TensorFlow would build the optimizer only after the first gradient, at the wrong weights."""
    parts = wrappers.within(getattr(model, "optimizer", None))
    if any(x.state.is_waiting for x in parts) and model.built and not wrappers.has_own_step(model):
        strategy = getattr(model, "distribute_strategy", None)
        with strategy.scope() if strategy else contextlib.nullcontext():
            model.optimizer.build(model.trainable_variables)


def _callbacks(arguments: dict[str, Any], optimizers: list[Optimizer]) -> Any:
    """kopt's callbacks and then the user's, so that all of those see the averaged weights."""
    given: Any = arguments.get("callbacks")
    is_list = isinstance(given, keras.callbacks.CallbackList)
    theirs = given.callbacks if is_list else keras.tree.flatten(given or [])
    ours: list[keras.callbacks.Callback] = [
        ScheduleFitter(optimizers, functools.partial(epoch_lengths, dict(arguments))),
        Warner(wrappers.own_optimizers(arguments["self"])),
    ]
    if needs_averaged_weights(arguments["self"]):
        own = [x for x in theirs if isinstance(x, AveragedWeights)]
        theirs = [x for x in theirs if x not in own]
        ours.append(copy.copy(own[0]) if own else AveragedWeights())
        ours[-1].attach(arguments, theirs)
    if not is_list:
        return ours + theirs
    for callback in ours:
        callback.set_model(arguments["self"])
        callback.set_params(given.params or {})
    extended = copy.copy(given)
    extended.callbacks = ours + theirs
    return extended


def _wrap_fit(original: Method) -> Method:
    @functools.wraps(original)
    def fit(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        optimizers = _bind(model)
        is_ours = optimizers or refreshes_batch_norm(getattr(model, "optimizer", None))
        # With MLflow's autolog in between, this wrapper may be called by another copy of itself.
        if not is_ours or any(x.rate.is_in_fit for x in optimizers):
            return original(model, *args, **kwargs)
        call = inspect.signature(original).bind(model, *args, **kwargs)
        data = call.arguments.get("x")
        if inspect.isgenerator(data):
            # A generator can't be read twice, so its first batch is put back.
            rest, data = data, collections.deque(itertools.islice(data, 1))
            call.arguments["x"] = (batch for batch in itertools.chain(data, rest))
        callbacks = call.arguments["callbacks"] = _callbacks(call.arguments, optimizers)
        try:
            for optimizer in optimizers:
                optimizer.rate.is_in_fit = True
                optimizer.settings.refresh()
            with _offering(optimizers, data, call.arguments.get("batch_size") or 32):
                _build_if_loaded(model)
                return original(*call.args, **call.kwargs)
        except KeyboardInterrupt:
            # After Ctrl-C, the user will want the averaged weights.
            for callback in getattr(callbacks, "callbacks", callbacks):
                if isinstance(callback, AveragedWeights):
                    callback.leave_training()
            raise
        finally:
            for optimizer in optimizers:
                optimizer.rate.is_in_fit = False

    return fit


def _wrap_train_on_batch(original: Method) -> Method:
    @functools.wraps(original)
    def train_on_batch(model: keras.Model, x: Any, *args: Any, **kwargs: Any) -> Any:
        optimizers = wrappers.optimizers_of(model)
        for optimizer in wrappers.own_optimizers(model):
            # `apply` does these too, but doesn't run again once the step is compiled.
            optimizer.rate.require_length()
            optimizer.state.revive_adapters()
        with _offering(optimizers, x, batch_size=sys.maxsize):
            if not any(x.keeps_average for x in optimizers):
                return original(model, x, *args, **kwargs)
            _build_if_loaded(model)
            swap_weights(model, averaged=False)
            try:
                return original(model, x, *args, **kwargs)
            finally:
                swap_weights(model, averaged=True)

    return train_on_batch


def _wrap_loss_scaling(original: Method) -> Method:
    @functools.wraps(original)
    def constructor(wrapper: keras.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        for optimizer in wrappers.within(wrapper):
            optimizer.is_loss_scaled = True

    return constructor


def install() -> None:
    """Each method is wrapped where it is defined, so that Keras doesn't take it for overridden."""
    wraps = {"compile": _wrap_compile, "fit": _wrap_fit, "train_on_batch": _wrap_train_on_batch}
    wraps["get_compile_config"] = _wrap_get_compile_config
    wraps["compile_from_config"] = _wrap_compile_from_config
    for name, wrap in wraps.items():
        for owner in keras.Model.__mro__:
            if name in vars(owner) and owner.__module__.startswith("keras."):
                setattr(owner, name, wrap(vars(owner)[name]))
    scaling = keras.optimizers.LossScaleOptimizer
    scaling.__init__ = _wrap_loss_scaling(scaling.__init__)

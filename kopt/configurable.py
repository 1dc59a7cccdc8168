"""An optimizer's constructor, attributes and config, made from its declared fields."""

import inspect
from typing import Any, ClassVar, Self, TypeAlias, dataclass_transform

import keras
import numpy as np
from keras import ops

from .backend import KerasOptimizer, as_tensor, dtype_of
from .settings import Field, Settings, number

LearningRate: TypeAlias = Any
"""A number, a `LearningRateSchedule`, or a callable without arguments."""

_RATE: Field = number(0.0)


@dataclass_transform(eq_default=False)
class Configurable(KerasOptimizer):
    """Fields declared on the class become checked arguments and attributes."""

    fields: ClassVar[dict[str, Field]] = {}
    default_learning_rate: ClassVar[float] = 0.001
    _positional: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, keyword_only: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declared = {name: x for name, x in vars(cls).items() if isinstance(x, Field)}
        for name in declared:
            delattr(cls, name)
        if "learning_rate" in declared:
            cls.default_learning_rate = declared.pop("learning_rate").default
        cls.fields = declared | {k: x for k, x in cls.fields.items() if k not in declared}
        if not keyword_only:
            cls._positional = tuple(dict.fromkeys([*declared, *cls._positional]))
        own_constructor = cls.__init__ is not Configurable.__init__
        cls.__signature__ = None if own_constructor else cls._constructor_signature()

    @classmethod
    def _constructor_signature(cls) -> inspect.Signature:
        parameter = inspect.Parameter
        defaults = {name: field.default for name, field in cls.fields.items()}
        first = {"learning_rate": cls.default_learning_rate}
        first |= {name: defaults.pop(name) for name in cls._positional}
        return inspect.Signature(
            [parameter(k, parameter.POSITIONAL_OR_KEYWORD, default=x) for k, x in first.items()]
            + [parameter(k, parameter.KEYWORD_ONLY, default=x) for k, x in defaults.items()]
            + [parameter("name", parameter.KEYWORD_ONLY, default=None)]
        )

    def __init__(self, *args: Any, name: str | None = None, **kwargs: Any) -> None:
        given = self._constructor_signature().bind_partial(*args).arguments
        for repeated in given.keys() & kwargs.keys():
            raise TypeError(f"{type(self).__name__} got two values for `{repeated}`.")
        given |= kwargs
        rate_was_given = "learning_rate" in given
        rate = given.pop("learning_rate", self.default_learning_rate)
        settings = Settings(self.fields, given)
        rate = rate if callable(rate) else _RATE.check("learning_rate", rate)
        super().__init__(learning_rate=rate, name=name)
        # Keras's constructor has left plain attributes, which would hide the settings.
        for key in settings.fields:
            self.__dict__.pop(key, None)
        settings.typed_rate = rate
        self.settings, self.rate_was_given = settings, rate_was_given
        self.has_stepped = self.is_copy = self.is_wrapped = False
        if not callable(rate) and self.rate_source.dtype == "float64":
            self.learning_rate = rate

    def wrap(self, inner: "Configurable", fields: dict[str, Field], given: dict[str, Any]) -> None:
        """Become `inner`'s wrapper: share its rate and settings, and add some fields to them."""
        if inner.built or inner.is_wrapped or fields.keys() & inner.settings.fields.keys():
            raise ValueError(f"{type(self).__name__} needs a new optimizer that nothing wraps yet.")
        inner.settings.fields |= fields
        inner.is_wrapped = True
        self.optimizer, self.settings = inner, inner.settings
        self.replace_rate_source(inner.rate_source)
        for name, value in given.items():
            if name == "learning_rate":
                self.learning_rate = value
            else:
                self.settings.set(name, value)

    def __getattr__(self, name: str) -> Any:
        settings = vars(self).get("settings")
        if settings is None or name not in settings.fields:
            raise AttributeError(f"{type(self).__name__} has no attribute `{name}`.")
        return settings.values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        settings = vars(self).get("settings")
        if settings is not None and name in settings.fields:
            settings.set(name, value)
        else:
            super().__setattr__(name, value)

    @property
    def learning_rate(self) -> Any:
        """The current rate. A schedule counts updates, not accumulated batches."""
        source = self.rate_source
        if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
            return source(self.iterations)
        return source if isinstance(source, keras.Variable) else source()

    @learning_rate.setter
    def learning_rate(self, rate: LearningRate) -> None:
        if callable(rate):
            if self.is_wrapped:
                raise ValueError("Set a schedule on the wrapper, not on the optimizer inside it.")
            if self.has_stepped:
                raise ValueError(
                    "`learning_rate` can't become a schedule after the first step, which has been "
                    "compiled without it. Give it to a new optimizer's constructor."
                )
            self.replace_rate_source(rate)
        elif not isinstance(self.rate_source, keras.Variable):
            raise TypeError(
                "This optimizer follows a schedule, so its `learning_rate` can't be set. "
                "Construct it with a number instead."
            )
        elif _is_traced(rate):
            self.rate_source.assign(rate)
        else:
            self.settings.typed_rate = _RATE.check("learning_rate", rate)
            self.rate_source.assign(as_tensor(self.settings.typed_rate, self.rate_source.dtype))

    def rate_as_typed(self) -> float:
        """0.01 rather than 0.009999999776, unless the variable has been assigned directly."""
        stored = ops.convert_to_numpy(self.rate_source)
        if stored == np.asarray(self.settings.typed_rate, stored.dtype):
            return self.settings.typed_rate
        return float(str(stored))

    def widen_learning_rate(self, dtype: str) -> None:
        """Keep the rate as precise as the weights, whatever Keras's `floatx`."""
        source = self.rate_source
        if isinstance(source, keras.Variable) and dtype_of(source) not in (dtype, "float64"):
            value = as_tensor(self.rate_as_typed(), dtype)
            self.replace_rate_source(self.new_variable("learning_rate", value))

    def get_config(self) -> dict[str, Any]:
        config = {"name": self.name, "learning_rate": super().get_config()["learning_rate"]}
        if isinstance(self.rate_source, keras.Variable):
            config["learning_rate"] = self.rate_as_typed()
        values = {name: self.settings.values[name] for name in self.fields}
        return config | {k: list(x) if isinstance(x, tuple) else x for k, x in values.items()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        optimizer = super().from_config(dict(config), custom_objects)
        optimizer.is_copy = True
        return optimizer


def _is_traced(value: Any) -> bool:
    if not ops.is_tensor(value):
        return False
    try:
        float(value)
    except TypeError:
        return True
    return False

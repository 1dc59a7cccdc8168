"""Keras's global settings. They decide results, so fingerprints and workers need them."""

from typing import Any

from keras import config

_NAMES = ("floatx", "epsilon", "image_data_format", "max_epochs", "max_steps_per_epoch", "x64_mode")


def current() -> dict[str, Any]:
    found = {name: getattr(config, name)() for name in _NAMES if hasattr(config, name)}
    found["dtype_policy"] = config.dtype_policy().name
    return found | {"flash_attention": config.is_flash_attention_enabled() is not False}


def apply(settings: dict[str, Any]) -> None:
    for name, value in settings.items() - current().items():
        if name == "flash_attention":
            (config.enable_flash_attention if value else config.disable_flash_attention)()
        else:
            getattr(config, f"set_{name}")(value)

"""Where kopt meets `compile` and `fit`: the wrap, callbacks, loss scaling and `with_options`."""

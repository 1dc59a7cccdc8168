"""Pieces that the built-in models share."""

from typing import Any

import keras
from keras import layers


def compiled(inputs: Any, hidden: Any, classes: int | None) -> keras.Model:
    """Add the output layer and loss for some classes, or for regression."""
    outputs = classes if classes and classes > 2 else 1
    model = keras.Model(inputs, layers.Dense(outputs, name="output")(hidden))
    if classes is None:
        model.compile(loss="mse", metrics=["mae"])
    elif classes == 2:
        accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)
        metrics = [accuracy, keras.metrics.AUC(name="auc", from_logits=True)]
        model.compile(loss=keras.losses.BinaryCrossentropy(from_logits=True), metrics=metrics)
    else:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(loss=loss, metrics=["accuracy"])
    return model


def mlp(features: int, widths: tuple[int, ...], classes: int | None) -> keras.Model:
    inputs = hidden = keras.Input((features,))
    for number, width in enumerate(widths, 1):
        hidden = layers.Dense(width, activation="relu", name=f"hidden_{number}")(hidden)
    return compiled(inputs, hidden, classes)

"""Searches for the width and learning rate of a small Keras model, with Hyperband. Kill it and
start it again: the trial that was under way goes on from its last epoch.

    KERAS_BACKEND=torch python keras_search.py searches
    stepwell best searches/sine/runs
"""

import argparse

import keras
import keras_tuner
import numpy as np
import stepwell.keras_tuner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory")
parser.add_argument("--epochs", type=int, default=9)
args = parser.parse_args()


def build(hp: keras_tuner.HyperParameters) -> keras.Model:
    width, rate = hp.Int("width", 8, 64, step=8), hp.Float("rate", 3e-3, 0.1, sampling="log")
    layers = [keras.layers.Dense(width, activation="tanh"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


x = np.random.default_rng(0).uniform(-3, 3, (1000, 1)).astype(np.float32)
tuner = stepwell.keras_tuner.Hyperband(
    build, "val_loss", max_epochs=args.epochs, directory=args.directory, project_name="sine"
)
tuner.search(x, np.sin(x), validation_split=0.2, verbose=0)

(model,) = tuner.get_best_models()
print(f"the best model's loss is {model.evaluate(x, np.sin(x), verbose=0):.4f}")

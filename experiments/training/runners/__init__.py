"""The ways to run a trial: by plain `fit`, or in epochs compiled for TensorFlow or JAX."""

"""The compiled TensorFlow runner. Nothing else in the lab imports TensorFlow."""

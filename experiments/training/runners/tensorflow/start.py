"""Having TensorFlow say what it says once in a process, while nobody is listening."""

import tensorflow as tf


def announce() -> None:
    tf.get_logger().setLevel("ERROR")
    # The first XLA compilation in a process announces itself.
    tf.function(lambda: tf.constant(1.0) + 1, jit_compile=True, autograph=False)()

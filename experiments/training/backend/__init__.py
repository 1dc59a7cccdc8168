"""What only the lab needs of a backend, and of Keras's insides."""

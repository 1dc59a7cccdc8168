"""Which trials to ask for next, given all results so far. It does no I/O."""

"""One step of a rule: gradients, buckets of variables, how state is stored, and averages."""

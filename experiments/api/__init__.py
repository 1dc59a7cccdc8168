"""`compare`, `train` and `predict`, and their stages."""

"""One file for each algorithm, holding its equations and nothing else."""

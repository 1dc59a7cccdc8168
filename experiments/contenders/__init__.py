"""Naming optimizers, and lining them up with batch sizes and schedules."""

"""Submits a launch to Slurm as job arrays, and runs each of their tasks on its node."""

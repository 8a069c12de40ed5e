"""Runs a job for each game and seed, on this machine or on Slurm, for `batch-rl launch` and `batch-rl status`."""

"""Games x seeds as parallel jobs, on this machine or on Slurm. Used through `batch-rl launch` and `status`."""

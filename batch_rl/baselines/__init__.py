"""Only the entry point `python -m batch_rl.baselines.train`, which is also called `batch-rl train`."""

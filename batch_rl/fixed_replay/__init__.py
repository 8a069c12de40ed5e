"""Only the entry point `python -m batch_rl.fixed_replay.train`, which is also called `batch-rl train-offline`."""

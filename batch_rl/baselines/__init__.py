"""Online training that logs every step. Run it as `python -m batch_rl.baselines.train`."""

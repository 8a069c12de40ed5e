"""Offline training on logged data. Run it as `python -m batch_rl.fixed_replay.train`."""

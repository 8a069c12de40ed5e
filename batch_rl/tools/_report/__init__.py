"""`batch-rl report`."""

"""What users hold: datasets, their subsets and episodes, and a writer. `batch_rl` exports the public names."""

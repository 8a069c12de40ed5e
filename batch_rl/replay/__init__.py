"""Where a learner's batches come from. `source.py` has the interface that every source implements."""

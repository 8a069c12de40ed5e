"""A run folder's own files: commits, checkpoints, policies and metrics. Shards belong to `storage`."""

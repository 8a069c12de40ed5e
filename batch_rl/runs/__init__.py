"""A run folder's own files: commits, checkpoints and policies. Shards and metrics belong to `storage`."""

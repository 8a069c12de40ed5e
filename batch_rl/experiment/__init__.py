"""What the online and offline runners share: gin loading, checkpoints, metrics, progress and evaluation."""

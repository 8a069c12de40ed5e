"""Playing: the driver that steps emulators with a policy, evaluation, and `collect`."""

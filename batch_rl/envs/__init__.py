"""Atari with sticky actions, Gymnasium environments, and pools of emulators.

The public names are exported by `batch_rl`.
"""

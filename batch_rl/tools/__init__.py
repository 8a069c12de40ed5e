"""Plays logged episodes again: to look at them, to check or rebuild their frames, or to derive other observations."""

from batch_rl.tools._resimulate import NativeFrame, executed_actions, resimulate

__all__ = ["NativeFrame", "executed_actions", "resimulate"]

"""Shares datasets without their frames: compact exports, their cards, the stores that hold them, and `pull`."""

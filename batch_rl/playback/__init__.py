"""Plays logged episodes again, and so gives their frames to runs that are stored without them."""

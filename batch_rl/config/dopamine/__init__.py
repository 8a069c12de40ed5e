"""Reads gin files of google-research/batch_rl and Dopamine, by rewriting their names as ours.

Here *old* means of those two code bases. A config that has no old name and no old import is not translated.
"""

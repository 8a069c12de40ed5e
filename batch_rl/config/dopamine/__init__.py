"""Reads gin files of google-research/batch_rl and Dopamine, by rewriting their names as ours.

Here *old* means of those two code bases. A config that has no old name and no old import is not translated.
"""

from batch_rl.config.dopamine._names import COMMON_SELECTORS, has_old_names, without_old_imports
from batch_rl.config.dopamine._translation import translate

__all__ = ["COMMON_SELECTORS", "has_old_names", "translate", "without_old_imports"]

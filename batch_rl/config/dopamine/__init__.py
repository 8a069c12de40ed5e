"""The gin names of google-research/batch_rl and Dopamine, rewritten as ours before a config is checked.

A config is translated only if `has_old_names` finds one in it.
"""

from batch_rl.config.dopamine._names import COMMON_SELECTORS, has_old_names, is_old, own_imports
from batch_rl.config.dopamine._translation import translate

__all__ = ["COMMON_SELECTORS", "has_old_names", "is_old", "own_imports", "translate"]

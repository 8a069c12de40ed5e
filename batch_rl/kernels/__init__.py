"""The Nature torso and its gradient step, on sparse C++ kernels for the CPU or on plain XLA.

Private, with all its modules. `batch_rl.agents` exports `NatureTorso`.
"""

from batch_rl.kernels.descent import Gradient, descend, differentiate
from batch_rl.kernels.optimizers import adam, rmsprop
from batch_rl.kernels.paths import instruction_set, resolve_path, use_path
from batch_rl.kernels.torso import NatureTorso

__all__ = [
    "Gradient",
    "NatureTorso",
    "adam",
    "descend",
    "differentiate",
    "instruction_set",
    "resolve_path",
    "rmsprop",
    "use_path",
]

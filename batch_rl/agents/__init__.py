"""What an agent of your own is built from: a network, a loss and a way to explore."""

from batch_rl.agents._interfaces import LossInputs, NetworkOutput, select
from batch_rl.agents._losses import dqn_loss, quantile_loss
from batch_rl.kernels import NatureTorso

__all__ = ["LossInputs", "NatureTorso", "NetworkOutput", "dqn_loss", "quantile_loss", "select"]

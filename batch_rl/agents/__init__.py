"""What an agent of your own is built from: a torso or a whole network, a loss, and a way to explore."""

from batch_rl.agents.interfaces import LossInputs, NetworkOutput, select
from batch_rl.agents.losses import dqn_loss, quantile_loss
from batch_rl.kernels.torso import NatureTorso

__all__ = ["LossInputs", "NatureTorso", "NetworkOutput", "dqn_loss", "quantile_loss", "select"]

"""What an agent of your own is built from: torsos, heads, losses, and the data that passes between them."""

from batch_rl.agents.augmentations import random_shift
from batch_rl.agents.interfaces import LossInputs, NetworkOutput, select
from batch_rl.agents.losses import (
    advantage_loss,
    bc_loss,
    bcq_loss,
    categorical_loss,
    cql_loss,
    cql_penalty,
    dqn_loss,
    multi_head_loss,
    pqn_loss,
    quantile_loss,
    td_error,
)
from batch_rl.agents.methods.dr3 import dr3_loss
from batch_rl.agents.methods.expert import DuelingQuantileNetwork, quantile_advantage_loss
from batch_rl.agents.methods.iqn import IQNNetwork, iqn_loss
from batch_rl.agents.methods.munchausen import munchausen_loss
from batch_rl.agents.methods.rainbow import FullRainbowNetwork, categorical_cql_loss
from batch_rl.agents.networks import (
    BCNetwork,
    BCQNetwork,
    CategoricalNetwork,
    DQNNetwork,
    DuelingNetwork,
    MultiHeadNetwork,
    Network,
    PQNNetwork,
    QuantileNetwork,
)
from batch_rl.agents.torsos import ImpalaTorso, NatureTorso

__all__ = [
    "BCNetwork",
    "BCQNetwork",
    "CategoricalNetwork",
    "DQNNetwork",
    "DuelingNetwork",
    "DuelingQuantileNetwork",
    "FullRainbowNetwork",
    "IQNNetwork",
    "ImpalaTorso",
    "LossInputs",
    "MultiHeadNetwork",
    "NatureTorso",
    "Network",
    "NetworkOutput",
    "PQNNetwork",
    "QuantileNetwork",
    "advantage_loss",
    "bc_loss",
    "bcq_loss",
    "categorical_cql_loss",
    "categorical_loss",
    "cql_loss",
    "cql_penalty",
    "dqn_loss",
    "dr3_loss",
    "iqn_loss",
    "multi_head_loss",
    "munchausen_loss",
    "pqn_loss",
    "quantile_advantage_loss",
    "quantile_loss",
    "random_shift",
    "select",
    "td_error",
]

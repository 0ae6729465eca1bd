"""Networks: modules that map ``(x, state)`` to ``(y, state)`` and know their specs."""

from alf_lite.layers.activation import clipped_exp
from alf_lite.networks.actors import (
    ActorDistributionNetwork,
    ActorDistributionRNNNetwork,
    ActorNetwork,
    ActorRNNNetwork,
)
from alf_lite.networks.containers import Branch, Parallel, Sequential
from alf_lite.networks.critics import CriticNetwork, CriticQuantileNetwork, CriticRNNNetwork, DynamicsNetwork
from alf_lite.networks.encoders import EmbeddingPreprocessor, EncodingNetwork, LSTMEncodingNetwork
from alf_lite.networks.images import ImageDecodingNetwork, ImageEncodingNetwork
from alf_lite.networks.mixtures import MixtureProjectionNetwork
from alf_lite.networks.network import Network
from alf_lite.networks.noisy import NoisyFC
from alf_lite.networks.projections import (
    BetaProjectionNetwork,
    CategoricalProjectionNetwork,
    NormalProjectionNetwork,
    OnehotCategoricalProjectionNetwork,
    StableNormalProjectionNetwork,
    TruncatedProjectionNetwork,
)
from alf_lite.networks.recurrent import GRUCell, LSTMCell
from alf_lite.networks.temporal import Delay, TemporalPool
from alf_lite.networks.values import QNetwork, QRNNNetwork, ValueNetwork, ValueRNNNetwork
from alf_lite.networks.wrappers import Echo, NetworkWrapper, Residue, WithPrior

__all__ = [
    "ActorDistributionNetwork",
    "ActorDistributionRNNNetwork",
    "ActorNetwork",
    "ActorRNNNetwork",
    "BetaProjectionNetwork",
    "Branch",
    "CategoricalProjectionNetwork",
    "CriticNetwork",
    "CriticQuantileNetwork",
    "CriticRNNNetwork",
    "Delay",
    "DynamicsNetwork",
    "Echo",
    "EmbeddingPreprocessor",
    "EncodingNetwork",
    "GRUCell",
    "ImageDecodingNetwork",
    "ImageEncodingNetwork",
    "LSTMCell",
    "LSTMEncodingNetwork",
    "MixtureProjectionNetwork",
    "Network",
    "NetworkWrapper",
    "NoisyFC",
    "NormalProjectionNetwork",
    "OnehotCategoricalProjectionNetwork",
    "Parallel",
    "QNetwork",
    "QRNNNetwork",
    "Residue",
    "Sequential",
    "StableNormalProjectionNetwork",
    "TemporalPool",
    "TruncatedProjectionNetwork",
    "ValueNetwork",
    "ValueRNNNetwork",
    "WithPrior",
    "clipped_exp",
]

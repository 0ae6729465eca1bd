"""The public networks."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import TanhTransform, Uniform

from alf_lite import BoundedTensorSpec, TensorSpec
from alf_lite import layers as L
from alf_lite import networks as N
from tests.catalogue.case import ACTION, CHOICE, OBSERVATION, Case, like, normal, pair

BOTH = (OBSERVATION, ACTION)
IMAGE = TensorSpec((2, 4, 4))
MIXED = {"vector": OBSERVATION, "choice": CHOICE}
PLANES = {"image": IMAGE, "mask": TensorSpec((4, 4))}
CHOICES = BoundedTensorSpec((2,), "int64", 0, 3)
MATRIX = TensorSpec((2, 2))
SPECS = {"input_tensor_spec": OBSERVATION, "name": "named"}


def accumulate(x, total):
    return x * total, total + x


def echo_block():
    steps = L.NestConcat(), N.GRUCell(6, 4), L.Branch(L.FC(4, 3), L.FC(4, 2, torch.tanh))
    return N.Sequential(*steps, input_tensor_spec=(OBSERVATION, TensorSpec((2,))))


def echo_block_of_dicts():
    steps = L.NestSum(), L.Branch(output=L.FC(4, 3), echo=L.FC(4, 4, torch.tanh))
    return N.Sequential(*steps, input_tensor_spec={"input": OBSERVATION, "echo": OBSERVATION})


def tied_norm():
    fc = L.FC(4, 4, torch.tanh, use_bn=True)
    return N.Sequential(fc, N.GRUCell(4, 4), fc)


def hidden_options():
    return {
        "activation": nn.PReLU(),
        "kernel_initializer": nn.init.orthogonal_,
        "use_fc_bn": True,
        "use_fc_ln": True,
        "dropout": 0.25,
        "name": "named",
    }


def encoder_options():
    return {
        "input_preprocessors": {"image": None, "mask": L.Sequential(L.Reshape(1, 4, 4), L.Conv2D(1, 1, 1))},
        "preprocessing_combiner": L.NestConcat(dim=0),
        "conv_layer_params": [(3, 2, 2, 1), (2, 2, 1)],
    }


def ready_made(cls, *specs, sizes="fc_layer_params", **options):
    """The cases of the options that all ready-made networks on one input share."""
    build = functools.partial(cls, **{sizes: (4, 4)}, **options)
    return {
        cls.__name__: Case(lambda: build(OBSERVATION, *specs), normal(4)),
        f"{cls.__name__}-hidden": Case(lambda: build(OBSERVATION, *specs, **hidden_options()), normal(4), random=True),
        f"{cls.__name__}-encoder": Case(lambda: build(PLANES, *specs, **encoder_options()), like(PLANES)),
    }


def pair_options():
    options = encoder_options()
    return {
        "observation_input_processors": options["input_preprocessors"],
        "observation_preprocessing_combiner": options["preprocessing_combiner"],
        "observation_conv_layer_params": options["conv_layer_params"],
        "observation_fc_layer_params": [4],
        "action_input_processors": {"vector": None, "choice": N.EmbeddingPreprocessor(CHOICE, 4)},
        "action_preprocessing_combiner": L.NestSum(),
        "action_fc_layer_params": [3],
        "observation_action_combiner": L.NestConcat(dim=0),
        "last_kernel_initializer": nn.init.normal_,
        "output_tensor_spec": MATRIX,
    }


def small_pair_options():
    """Every option on a pair, with few layers. ``pair_options`` has the layers."""
    return {
        **dict.fromkeys(["observation_conv_layer_params", "observation_fc_layer_params", "action_fc_layer_params"], ()),
        **dict.fromkeys(["observation_input_processors", "action_preprocessing_combiner"], L.Scale(2)),
        **dict.fromkeys(["action_input_processors", "observation_preprocessing_combiner"], L.Identity()),
        "observation_action_combiner": L.NestOuterProduct(),
        "last_kernel_initializer": nn.init.normal_,
        "output_tensor_spec": MATRIX,
    }


def recurrent(cls, *specs, **options):
    """One small case with every option of a recurrent network. ``ready_made`` has the layers that they add."""

    def build():
        encoder = {"input_preprocessors": [None, L.Scale(2)], "preprocessing_combiner": L.NestConcat()}
        sizes = {"conv_layer_params": (), "fc_layer_params": (), "lstm_hidden_size": 3}
        return cls(BOTH, *specs, **encoder, **sizes, **hidden_options(), **options)

    return {cls.__name__: Case(build, pair(4, 2))}


def recurrent_critic():
    sizes = {"joint_fc_layer_params": (), "lstm_hidden_size": (3,), "critic_fc_layer_params": ()}
    return N.CriticRNNNetwork(BOTH, **sizes, **small_pair_options(), **hidden_options())


def quantile_critic():
    return N.CriticQuantileNetwork(
        BOTH,
        OBSERVATION,
        obs_act_tau_joint_fc_layer_params=[4],
        obs_act_joint_fc_layer_params=(),
        obs_act_activation=torch.tanh,
        tau_embedding_dim=3,
        tau_input_processors=L.Reshape(4, 1),
        tau_fc_layer_params=(),
        tau_activation=torch.tanh,
        use_fc_bn=True,
        use_fc_ln=False,
        kernel_initializer=nn.init.orthogonal_,
        name="named",
        **small_pair_options(),
    )


def head(cls, *args, **options):
    return {cls.__name__: Case(lambda: cls(4, *args, name="named", **options), normal(4))}


def around(loc, scale, lower_bound, upper_bound):
    return Uniform((loc - scale).maximum(lower_bound), (loc + scale).minimum(upper_bound), validate_args=False)


HEADS = {
    "discrete_projection_net_ctor": N.OnehotCategoricalProjectionNetwork,
    "continuous_projection_net_ctor": functools.partial(N.NormalProjectionNetwork, std_transform=N.clipped_exp),
}
PROJECTED = {"activation": torch.tanh, "projection_output_init_gain": 0.5}
SQUASHED = {
    "squash_mean": False,
    "state_dependent_std": True,
    "scale_distribution": True,
    "dist_squashing_transform": TanhTransform(),
    **PROJECTED,
}
IMAGES = {"same_padding": True, "activation": torch.tanh, "kernel_initializer": nn.init.orthogonal_, "name": "named"}
LAST = {
    "last_layer_size": 4,
    "last_activation": torch.tanh,
    "last_kernel_initializer": nn.init.normal_,
    "output_tensor_spec": MATRIX,
}

CASES = {
    "Sequential-network": Case(lambda: N.Sequential(L.FC(4, 4, F.elu), L.FC(4, 2)), normal(4)),
    "Sequential-empty": Case(lambda: N.Sequential(**SPECS), normal(4)),
    "Sequential-no_spec": Case(lambda: N.Sequential(torch.tanh, N.GRUCell(4, 2)), normal(4)),
    "Sequential-skip": Case(
        lambda: N.Sequential(a=L.FC(4, 4), b=N.LSTMCell(4, 4), c=(("input", "b"), L.AddN()), output=("a", "c")),
        normal(4),
    ),
    "Sequential-recurrent": Case(
        lambda: N.Sequential(
            steps=[L.FC(4, 4), torch.relu, N.GRUCell(4, 4), L.FC(4, 4, use_bn=True), N.Delay(OBSERVATION), F.normalize]
        ),
        normal(4),
    ),
    "Sequential-tied_norm": Case(tied_norm, normal(4)),
    "Sequential-heads": Case(
        lambda: N.Sequential(L.FC(4, 4, torch.relu), L.Replicate(2), N.GRUCell(4, 3).make_parallel(2)), normal(4)
    ),
    "Branch-network": Case(lambda: N.Branch(L.FC(4, 2), torch.tanh, **SPECS), normal(4)),
    "Branch-recurrent": Case(lambda: N.Branch(b=N.LSTMCell(4, 2), a=L.FC(4, 3)), normal(4)),
    "Branch-nest": Case(lambda: N.Branch(branches=[N.Delay(OBSERVATION), {"a": L.FC(4, 1)}]), normal(4)),
    "Parallel": Case(lambda: N.Parallel((L.FC(4, 2), N.GRUCell(2, 3))), pair(4, 2)),
    "Parallel-spec": Case(
        lambda: N.Parallel({"vector": torch.tanh, "choice": L.OneHot(3)}, MIXED, "named"), like(MIXED)
    ),
    "Echo": Case(lambda: N.Echo(echo_block()), normal(4)),
    "Echo-dicts": Case(lambda: N.Echo(echo_block_of_dicts(), **SPECS), normal(4)),
    "Residue": Case(lambda: N.Residue(L.FC(4, 4)), normal(4)),
    "Residue-recurrent": Case(lambda: N.Residue(N.LSTMCell(4, 4), activation=nn.PReLU(), **SPECS), normal(4)),
    "LSTMCell": Case(lambda: N.LSTMCell(4, 3), normal(4)),
    "LSTMCell-square": Case(lambda: N.LSTMCell(4, 4, "named"), normal(4)),
    "GRUCell": Case(lambda: N.GRUCell(4, 4, "named"), normal(4)),
    "Delay": Case(lambda: N.Delay(OBSERVATION), normal(4)),
    "Delay-none": Case(lambda: N.Delay(OBSERVATION, 0, "named"), normal(4)),
    "Delay-nest": Case(lambda: N.Delay(MIXED, 2), like(MIXED)),
    "TemporalPool": Case(lambda: N.TemporalPool(4, 2, 2, mode="avg"), normal(4)),
    "TemporalPool-stack": Case(lambda: N.TemporalPool((2, 2), 3, name="named"), normal(2, 2)),
    "TemporalPool-skip": Case(lambda: N.TemporalPool((), 2, 3, torch.int64), like(CHOICE)),
    "TemporalPool-max": Case(lambda: N.TemporalPool(4, 2, 2, mode="max"), normal(4)),
    "TemporalPool-sliding_skip": Case(lambda: N.TemporalPool(4, 2, 2, sliding=True), normal(4)),
    "TemporalPool-sliding_avg": Case(lambda: N.TemporalPool(4, 2, 2, mode="avg", sliding=True), normal(4)),
    "TemporalPool-sliding_max": Case(lambda: N.TemporalPool(4, 2, 2, mode="max", sliding=True), normal(4)),
    "NetworkWrapper": Case(lambda: N.NetworkWrapper(nn.Linear(4, 2), **SPECS), normal(4)),
    "NetworkWrapper-state": Case(lambda: N.NetworkWrapper(accumulate, OBSERVATION, OBSERVATION), normal(4)),
    "WithPrior": Case(lambda: N.WithPrior(L.FC(4, 2, use_bn=True)), normal(4)),
    "WithPrior-recurrent": Case(lambda: N.WithPrior(N.GRUCell(4, 2), 3.0, "named"), normal(4)),
    "EmbeddingPreprocessor": Case(lambda: N.EmbeddingPreprocessor(CHOICE, 4, "named"), like(CHOICE)),
    "EmbeddingPreprocessor-offset": Case(
        lambda: N.EmbeddingPreprocessor(BoundedTensorSpec((2,), "int32", -1, 2), 3),
        like(BoundedTensorSpec((2,), "int32", -1, 2)),
    ),
    "EmbeddingPreprocessor-image": Case(
        lambda: N.EmbeddingPreprocessor(
            IMAGE, 3, conv_layer_params=[(2, 3, 1)], fc_layer_params=[3], activation=F.elu, last_activation=torch.tanh
        ),
        like(IMAGE),
    ),
    "ImageEncodingNetwork": Case(
        lambda: N.ImageEncodingNetwork(2, 4, [(2, 3, 2)], flatten_output=True, **IMAGES), like(IMAGE)
    ),
    "ImageDecodingNetwork": Case(
        lambda: N.ImageDecodingNetwork(
            4, [(2, 3, 2)], (2, 1), 2, preprocess_fc_layer_params=[3], output_activation=torch.sigmoid, **IMAGES
        ),
        normal(4),
    ),
    "NoisyFC": Case(
        lambda: N.NoisyFC(
            *(4, 3, 0.4, 0.5, torch.tanh, True, True),
            bn_ctor=functools.partial(nn.BatchNorm1d, momentum=0.5),
            kernel_initializer=nn.init.orthogonal_,
            kernel_init_gain=0.5,
            bias_init_value=0.1,
            bias_initializer=nn.init.normal_,
            name="named",
        ),
        normal(4),
        random=True,
    ),
    **ready_made(N.EncodingNetwork),
    "EncodingNetwork-last": Case(lambda: N.EncodingNetwork(MATRIX, **LAST), normal(2, 2)),
    **ready_made(N.LSTMEncodingNetwork, sizes="pre_fc_layer_params", hidden_size=4),
    "LSTMEncodingNetwork-last": Case(
        lambda: N.LSTMEncodingNetwork(OBSERVATION, hidden_size=(3, 4), post_fc_layer_params=[4], **LAST), normal(4)
    ),
    "CriticNetwork": Case(lambda: N.CriticNetwork(BOTH, joint_fc_layer_params=(5, 5)), pair(4, 2)),
    "CriticNetwork-hidden": Case(
        lambda: N.CriticNetwork(BOTH, joint_fc_layer_params=[4], **hidden_options()), pair(4, 2), random=True
    ),
    "CriticNetwork-encoders": Case(lambda: N.CriticNetwork((PLANES, MIXED), **pair_options()), like((PLANES, MIXED))),
    "CriticRNNNetwork": Case(recurrent_critic, pair(4, 2)),
    "CriticQuantileNetwork": Case(quantile_critic, like((BOTH, OBSERVATION))),
    **ready_made(N.QNetwork, CHOICE),
    "QNetwork-nest": Case(
        lambda: N.QNetwork(OBSERVATION, (CHOICE, CHOICES), last_kernel_initializer=nn.init.normal_), normal(4)
    ),
    **ready_made(N.ValueNetwork),
    "ValueNetwork-output": Case(lambda: N.ValueNetwork(OBSERVATION, output_tensor_spec=MATRIX), normal(4)),
    **ready_made(N.ActorNetwork, ACTION),
    "ActorNetwork-nest": Case(
        lambda: N.ActorNetwork(OBSERVATION, {"a": ACTION, "b": BoundedTensorSpec(())}, squashing_func=F.softsign),
        normal(4),
    ),
    **ready_made(N.ActorDistributionNetwork, ACTION),
    "ActorDistributionNetwork-nest": Case(
        lambda: N.ActorDistributionNetwork(OBSERVATION, {"a": ACTION, "b": CHOICE}, scale_distribution=True), normal(4)
    ),
    "ActorDistributionNetwork-std": Case(
        lambda: N.ActorDistributionNetwork(OBSERVATION, (BoundedTensorSpec(()), CHOICES), state_dependent_std=True),
        normal(4),
    ),
    "ActorDistributionNetwork-heads": Case(
        lambda: N.ActorDistributionNetwork(OBSERVATION, (ACTION, CHOICE), **HEADS), normal(4)
    ),
    **recurrent(N.ActorRNNNetwork, ACTION, actor_fc_layer_params=(), squashing_func=F.softsign),
    **recurrent(N.ActorDistributionRNNNetwork, ACTION, actor_fc_layer_params=(), **HEADS),
    **recurrent(N.QRNNNetwork, CHOICE, value_fc_layer_params=(), last_kernel_initializer=nn.init.normal_),
    **recurrent(N.ValueRNNNetwork, value_fc_layer_params=(), output_tensor_spec=MATRIX),
    **head(
        N.CategoricalProjectionNetwork,
        CHOICES,
        fc_ctor=functools.partial(L.FC, use_ln=True),
        logits_init_output_factor=1,
    ),
    **head(
        N.OnehotCategoricalProjectionNetwork, CHOICES, logits_init_output_factor=1, mode="gumbel", gumbel_temperature=2
    ),
    **head(
        N.NormalProjectionNetwork,
        ACTION,
        std_bias_initializer_value=0.2,
        mean_transform=F.normalize,
        std_transform=torch.exp,
        **SQUASHED,
    ),
    **head(
        N.StableNormalProjectionNetwork,
        ACTION,
        inverse_std_transform="exp",
        init_std=0.5,
        min_std=0.1,
        max_std=2,
        **SQUASHED,
    ),
    **head(
        N.TruncatedProjectionNetwork,
        ACTION,
        scale_bias_initializer_value=0.1,
        state_dependent_scale=True,
        loc_transform=F.softsign,
        scale_transform=torch.exp,
        min_scale=0.8,
        max_scale=1.5,
        dist_ctor=around,
        **PROJECTED,
    ),
    # A clipped gradient is not a derivative, so it has a test of its own.
    **head(
        N.BetaProjectionNetwork,
        ACTION,
        activation=torch.exp,
        min_concentration=1,
        projection_output_init_gain=0.5,
        bias_init_value=0.1,
        grad_clip=None,
    ),
    **head(
        N.MixtureProjectionNetwork, ACTION, 4, N.TruncatedProjectionNetwork, mixture_ctor=N.CategoricalProjectionNetwork
    ),
    "DynamicsNetwork": Case(lambda: N.DynamicsNetwork(BOTH, joint_fc_layer_params=(4, 4)), pair(4, 2)),
    "DynamicsNetwork-hidden": Case(
        lambda: N.DynamicsNetwork(BOTH, joint_fc_layer_params=[4], **hidden_options()), pair(4, 2), random=True
    ),
    "DynamicsNetwork-prob": Case(
        lambda: N.DynamicsNetwork((MIXED, CHOICE), output_tensor_spec=MATRIX, prob=True), like((MIXED, CHOICE))
    ),
}

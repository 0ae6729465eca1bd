"""Checkpoints: writing and reading them, resuming from them, and reading those that are kept in ``stored``."""

import io

import pytest
import safetensors.torch
import torch
from torch import nn

from alf_lite import from_config, make_parallel, member, optim
from tests.catalogue import CASES
from tests.probes import LOOP_WARNING, assert_close, assert_equal, build, draw, every_third, loss_of, outputs
from tests.stored import make

pytestmark = pytest.mark.filterwarnings(LOOP_WARNING)
every_case = pytest.mark.parametrize("name", every_third(CASES, 2))


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def by_torch(source, target, directory):
    target.load_state_dict(reloaded(source.state_dict()))


def by_safetensors(source, target, directory):
    safetensors.torch.save_model(source, directory / "weights.safetensors")  # which, unlike save_file, takes ties
    safetensors.torch.load_model(target, directory / "weights.safetensors")


@every_case
def test_a_checkpoint_restores_the_ensemble(name, tmp_path):
    source, args = build(name)
    source(*args)
    for transfer in (by_torch, by_safetensors):
        target, _ = build(name)
        transfer(source, target, tmp_path)
        assert_equal(target.state_dict(), source.state_dict())
        assert_equal(outputs(target, args), outputs(source, args))


@every_case
def test_a_checkpoint_of_another_size_is_refused(name):
    ensemble, _ = build(name)
    before = reloaded(ensemble.state_dict())
    for other in (build(name, 1)[0], build(name, 4)[0], member(ensemble, 0)) if before else ():
        with pytest.raises(RuntimeError, match="size mismatch"):
            ensemble.load_state_dict(other.state_dict())
        assert_equal(ensemble.state_dict(), before)
    assert list(before) == list(CASES[name].build().state_dict())


def test_a_saved_member_holds_only_its_own_weights():
    saved = reloaded(member(make_parallel(nn.Linear(4, 2), 50), 7).state_dict())
    assert saved["weight"].untyped_storage().nbytes() == 4 * 2 * 4


OPTIMIZERS = {
    "torch": torch.optim.Adam,
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "ours": lambda parameters: optim.Adam(parameters, lr=[0.1, 0.01, 0.001]),
}
TRAINED = (
    *("CriticNetwork-hidden", "LSTMEncodingNetwork", "QNetwork-encoder", "ActorDistributionNetwork", "WithPrior"),
    *("Sequential-tied_norm", "nn.BatchNorm1d-cumulative", "nn.LSTM-dropout", "foreign-module_list"),
    *("foreign-branching", "FC-ensemble"),
)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("name", TRAINED)
def test_training_resumes_bit_for_bit(name, kind, tuned):
    def start():
        ensemble = build(name)[0].train()
        return ensemble, OPTIMIZERS[kind](ensemble.parameters())

    def train(ensemble, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(ensemble(*draw(name, ensemble))).backward()
            optimizer.step()
        return reloaded([ensemble.state_dict(), optimizer.state_dict(), torch.get_rng_state()])

    original = start()
    weights, moments, generator = train(*original)
    wanted = train(*original)
    ensemble, optimizer = start()
    ensemble.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    torch.set_rng_state(generator)
    got = train(ensemble, optimizer)
    assert_equal((got[0], got[1]["state"]), (wanted[0], wanted[1]["state"]))


def load_stored(config):
    ensemble, saved = from_config(config), torch.load(config.with_suffix(".pt"), weights_only=True)
    ensemble.load_state_dict(saved["weights"])
    return ensemble, saved


@pytest.mark.parametrize("config", make.CONFIGS, ids=lambda config: config.stem)
def test_stored_checkpoints_give_their_outputs(config):
    ensemble, saved = load_stored(config)
    assert list(ensemble.state_dict()) == list(saved["weights"])  # optimisers' checkpoints go by this order
    assert_close(make.respond(ensemble, saved["inputs"]), saved["outputs"])


def test_the_stored_optimizer_takes_its_next_step():
    ensemble, saved = load_stored(make.DIRECTORY / "critic.gin")
    optimizer = optim.Adam(ensemble.parameters())
    optimizer.load_state_dict(saved["optimizer"])
    make.train(ensemble, optimizer, saved["inputs"])
    assert_close(ensemble.state_dict(), saved["next weights"])

"""These also run on Tianshou 0.5 and 1.2."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from tianshou.data import Batch
from tianshou.utils import RunningMeanStd

import policyport
from tests.policies import all_policies
from tests.policies.environments import CHOICE, TORQUES, VECTOR
from tests.policies.tianshou import CLIPPED, gaussian_actor, lively
from tests.policies.tianshou_kinds import MAJOR, collecting, gaussian, layer, make_policy, net, with_critic

OBS = np.linspace(-4, 4, 6, dtype="f4")
export = partial(policyport.export, normalizer=False)


def ppo(seed):
    torch.manual_seed(seed)
    policy = make_policy("ppo", lively(gaussian_actor()), TORQUES, VECTOR, dist_fn=gaussian, **CLIPPED)
    return policy, with_critic(policy, layer("Critic", preprocess_net=net(6)))


def statistics():
    made = RunningMeanStd()
    made.update(np.random.default_rng(0).normal(3, 20, (50, 6)))
    return made


def assert_acts_like(bundle, policy, prepare=lambda obs: obs):
    (expected,) = collecting(policy, prepare)([{"obs": OBS}])
    np.testing.assert_allclose(policyport.load(bundle).act(OBS), expected, atol=1e-5)


@pytest.mark.slow
def test_weights_tolerate_what_only_training_uses(tmp_path):
    trained, agent = ppo(0)
    saved = {name: value for name, value in agent.state_dict().items() if "critic" not in name}
    torch.save(
        saved | {"critic7.weight": torch.ones(2), "actor_old.weight": torch.ones(2)}, tmp_path / "policy.pth"
    )
    blank, _ = ppo(1)
    with pytest.raises(policyport.MissingFacts, match="VectorEnvNormObs"):
        policyport.export(blank, tmp_path / "out", weights=tmp_path / "policy.pth")
    export(blank, tmp_path / "out", weights=tmp_path / "policy.pth")
    assert_acts_like(tmp_path / "out", trained)
    assert blank.training
    assert not any(value for name, value in vars(blank).items() if name.endswith("deterministic_eval"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda saved: {k: v for k, v in saved.items() if "actor.mu" not in k},
            r"lacks weights that acting uses: actor\.mu",
        ),
        (lambda saved: saved | {"actor.mu.model.2.weight": torch.ones(2, 2)}, "no place for"),
        (lambda saved: saved | {"actor.mu.model.0.bias": torch.full((2,), torch.nan)}, "NaN"),
    ],
)
def test_weights_must_be_those_of_the_acting_network(change, message, tmp_path):
    policy, _ = ppo(0)
    torch.save(change(policy.state_dict()), tmp_path / "policy.pth")
    with pytest.raises(policyport.InputError, match=message):
        export(policy, tmp_path / "out", weights=tmp_path / "policy.pth")


def test_statistics_saved_with_the_weights_are_built_in(tmp_path):
    trained, _ = ppo(0)
    torch.save({"model": trained.state_dict(), "obs_rms": statistics()}, tmp_path / "policy.pth")
    policyport.export(ppo(1)[0], tmp_path / "out", weights=tmp_path / "policy.pth")
    assert_acts_like(tmp_path / "out", trained, statistics().norm)


def test_a_whole_pickled_agent_needs_trust_and_brings_its_statistics(tmp_path):
    policy, agent = ppo(0)
    torch.save(agent, tmp_path / "policy.pt")
    (tmp_path / "env_obs_rms.pkl").write_bytes(pickle.dumps(statistics()))
    with pytest.raises(policyport.InputError, match=r"tianshou\..*--trust"):
        policyport.export(tmp_path / "policy.pt", tmp_path / "out")
    policyport.export(tmp_path / "policy.pt", tmp_path / "out", trust=True)
    assert_acts_like(tmp_path / "out", policy, statistics().norm)


@pytest.mark.skipif(MAJOR < 2, reason="written against the high-level API of Tianshou 2")
@pytest.mark.slow
def test_what_the_high_level_api_saves(tmp_path):
    from tianshou.highlevel.config import OffPolicyTrainingConfig
    from tianshou.highlevel.env import EnvFactoryRegistered, VectorEnvType
    from tianshou.highlevel.experiment import DQNExperimentBuilder, ExperimentConfig

    training = OffPolicyTrainingConfig(
        max_epochs=1, epoch_num_steps=20, num_training_envs=1, num_test_envs=1, batch_size=4
    )
    config = ExperimentConfig(watch=False, persistence_base_dir=str(tmp_path), log_file_enabled=False)
    factory = EnvFactoryRegistered(task="CartPole-v1", venv_type=VectorEnvType.DUMMY)
    DQNExperimentBuilder(factory, config, training).build().run(run_name="run")
    (saved,) = tmp_path.rglob("policy.pt")
    export(saved, tmp_path / "out", trust=True, outputs=["q_values"])
    expected = torch.load(saved, weights_only=False).policy.model(OBS[None, :4])[0][0].detach()
    np.testing.assert_allclose(
        policyport.load(tmp_path / "out").step(OBS[:4])["q_values"], expected, atol=1e-5
    )


def test_the_first_layer_gives_the_shape_where_nothing_else_does(tmp_path):
    policy = make_policy("dqn", lively(net(6, 4)), CHOICE)
    assert any("first layer" in note for note in export(policy, tmp_path).notes)
    assert_acts_like(tmp_path, policy)


def test_the_report_says_that_iqn_has_fixed_quantiles(tmp_path):
    subject = all_policies()["tianshou-iqn"](tmp_path)
    assert any(
        "fixed quantiles" in note for note in export(subject.source, tmp_path, **subject.options).notes
    )


def test_a_mask_inside_the_observation_needs_a_legal_action(tmp_path):
    subject = all_policies()["tianshou-dqn-masked"](tmp_path)
    export(subject.source, tmp_path, **subject.options)
    with pytest.raises(policyport.InputError, match="obs_mask allows no legal action"):
        policyport.load(tmp_path).act({"obs": OBS, "mask": np.zeros(4, bool)})


def test_numpy_and_pytorch_are_as_they_were_after_a_network_fails(tmp_path):
    def patched():
        return np.array, np.asarray, torch.from_numpy, torch.Tensor.transpose, set(vars(torch.Tensor))

    policy, before = make_policy("dqn", net(6, 4), CHOICE), patched()
    with pytest.raises(policyport.InputError, match="fails on observations"):
        export(policy, tmp_path, obs_shape=(5,))
    assert patched() == before


def test_other_kinds_are_refused_by_name(tmp_path):
    with pytest.raises(policyport.InputError, match="BCQPolicy cannot be exported: continuous BCQ"):
        policyport.export(make_policy("bcq", net(6, 2), TORQUES, VECTOR), tmp_path)


@pytest.mark.skipif(MAJOR < 2, reason="written against the algorithms of Tianshou 2")
def test_a_table_is_refused_by_name(tmp_path):
    from tianshou.algorithm.modelbased.psrl import PSRL, PSRLPolicy

    priors = {"trans_count_prior": np.ones((3, 4, 3)), "rew_mean_prior": np.zeros((3, 4))}
    policy = PSRLPolicy(**priors, rew_std_prior=np.ones((3, 4)), action_space=CHOICE)
    with pytest.raises(policyport.InputError, match="PSRL cannot be exported"):
        policyport.export(PSRL(policy=policy), tmp_path)


def around_a_policy(name):
    """An algorithm that only trains differently, and the policy that it acts through."""
    from tianshou import algorithm
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import ReplayBuffer

    adam, (policy, agent) = AdamOptimizerFactory(), ppo(0)
    critic = layer("Critic", preprocess_net=net(8))
    if name == "ICMOnPolicyWrapper":
        curiosity = layer(
            "discrete.IntrinsicCuriosityModule", feature_net=net(6), feature_dim=16, action_dim=2
        )
        scales = {"lr_scale": 1, "reward_scale": 1, "forward_loss_weight": 1}
        given = {"wrapped_algorithm": agent, "model": curiosity, "optim": adam, **scales}
    elif name == "GAIL":
        given = {"policy": policy, "critic": agent.critic, "optim": adam, "disc_optim": adam}
        given |= {"expert_buffer": ReplayBuffer(1), "disc_net": critic}
    else:
        policy = all_policies()["tianshou-sac" if name == "CQL" else "tianshou-td3"](None).source
        given = {"policy": policy, "policy_optim": adam, "critic": critic, "critic_optim": adam}
    return getattr(algorithm, name)(**given), policy


@pytest.mark.skipif(MAJOR < 2, reason="written against the algorithms of Tianshou 2")
@pytest.mark.parametrize("name", ["CQL", "TD3BC", "GAIL", "ICMOnPolicyWrapper"])
def test_an_algorithm_that_acts_through_a_covered_policy(name, tmp_path):
    trained, policy = around_a_policy(name)
    torch.save(trained.state_dict(), tmp_path / "policy.pth")
    blank = lively(around_a_policy(name)[0])
    export(blank, tmp_path / "out", weights=tmp_path / "policy.pth")
    assert_acts_like(tmp_path / "out", policy)


def test_weights_whose_names_suggest_training_are_loaded_if_acting_uses_them(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        policy = make_policy("dqn", lively(net(6, 4)), CHOICE, VECTOR)
        policy.target_encoder = encoder = torch.nn.Linear(6, 6)
        policy.model.register_forward_pre_hook(lambda _, given: encoder(torch.as_tensor(given[0])))
        return policy

    trained, path = build(0), tmp_path / "policy.pth"
    torch.save(trained.state_dict(), path)
    export(build(1), tmp_path / "out", weights=path, outputs=["q_values"])
    q_values = policyport.load(tmp_path / "out").step(OBS)["q_values"]
    np.testing.assert_allclose(q_values, trained.model(OBS[None])[0][0].detach(), atol=1e-5)
    torch.save(trained.model.state_dict(prefix="model."), path)
    with pytest.raises(policyport.InputError, match="target_encoder"):
        export(build(1), tmp_path / "out", weights=path)


def test_statistics_saved_as_plain_fields_are_built_in(tmp_path):
    trained, fields = ppo(0)[0], {"mean": np.ones(6), "var": np.full(6, 4.0)}
    torch.save({"model": trained.state_dict(), "obs_rms": fields}, tmp_path / "policy.pth")
    policyport.export(ppo(1)[0], tmp_path / "out", weights=tmp_path / "policy.pth")
    assert_acts_like(tmp_path / "out", trained, lambda obs: (obs - 1) / 2)


def test_the_example_may_be_a_batch(tmp_path):
    obs = {"agent_id": "first", "obs": OBS, "mask": np.arange(4) == 2}
    export(make_policy("dqn", lively(net(6, 4)), CHOICE), tmp_path, example=Batch(obs))
    assert policyport.load(tmp_path).act(obs) == 2

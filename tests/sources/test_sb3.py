import base64
import io
import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from gymnasium import spaces

import policyport
from policyport.sources.sb3.run_folder import normalizer_candidates
from tests.policies.environments import IMAGE, TORQUES, VECTOR, Toy
from tests.policies.sb3 import custom_extractor, make, normalized
from tests.support import codes_of, manifest_of, open_facts

OBS = np.linspace(-4, 4, 6, dtype="f4")


class RunsCode:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def pickled(value):
    return {":serialized:": base64.b64encode(pickle.dumps(value)).decode()}


def edit(path, settings=lambda data: None, weights=lambda saved: saved):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    data, buffer = json.loads(files["data"]), io.BytesIO()
    settings(data)
    torch.save(weights(torch.load(io.BytesIO(files["policy.pth"]))), buffer)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (files | {"data": json.dumps(data), "policy.pth": buffer.getvalue()}).items():
            archive.writestr(name, content)


@pytest.fixture
def saved(tmp_path):
    model = make("A2C", env=Toy(VECTOR, TORQUES)).learn(5)
    model.save(tmp_path / "model.zip")
    return model, tmp_path / "model.zip"


@pytest.fixture
def trained_normalized(tmp_path):
    env = normalized()
    model = make("A2C", env=env).learn(5)
    model.save(tmp_path / "model.zip")
    return model, env


def assert_acts_like(source, model, obs=OBS, seen=None, **options):
    out = source.parent / "bundle"
    report = policyport.export(source, out, **options)
    expected = model.predict(obs if seen is None else seen, deterministic=True)[0]
    np.testing.assert_allclose(policyport.load(out).act(obs), expected, atol=1e-5)
    return " ".join(report.notes)


@pytest.mark.parametrize(
    ("checkpoint", "files", "found"),
    [
        ("model.zip", ["vecnormalize.pkl", "replay_buffer.pkl"], ["vecnormalize.pkl"]),
        (
            "Ant-v4.zip",
            ["Ant-v4/vecnormalize.pkl", "Hopper-v4/vecnormalize.pkl"],
            ["Ant-v4/vecnormalize.pkl"],
        ),
        (
            "best_model.zip",
            ["Ant-v4.zip", "Ant-v4/vecnormalize.pkl", "Ant-v4/config.yml"],
            ["Ant-v4/vecnormalize.pkl"],
        ),
        (
            "rl_20_steps.zip",
            ["rl_vecnormalize_20_steps.pkl", "rl_vecnormalize_120_steps.pkl"],
            ["rl_vecnormalize_20_steps.pkl"],
        ),
        ("rl_20_steps.zip", ["rl_vecnormalize_40_steps.pkl"], []),
        ("a.zip", ["b.zip", "a_vecnormalize.pkl", "b_vecnormalize.pkl"], ["a_vecnormalize.pkl"]),
        (
            "model.zip",
            ["vec_normalize.pkl", "model/vecnormalize.pkl"],
            ["vec_normalize.pkl", "model/vecnormalize.pkl"],
        ),
    ],
)
def test_where_a_normalizer_is_looked_for(checkpoint, files, found, tmp_path):
    for name in (checkpoint, *files):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    assert normalizer_candidates(tmp_path / checkpoint) == [tmp_path / name for name in found]


def test_the_normalizer_beside_a_zip_is_used_and_named(trained_normalized, tmp_path):
    model, env = trained_normalized
    env.save(tmp_path / "stats.pkl")
    assert "from stats.pkl" in assert_acts_like(tmp_path / "model.zip", model, seen=env.normalize_obs(OBS))
    env.save(tmp_path / "vecnormalize.pkl")
    with pytest.raises(policyport.MissingFacts, match=r"stats\.pkl or .*vecnormalize\.pkl"):
        policyport.export(tmp_path / "model.zip", tmp_path / "out")


def test_a_model_trained_under_a_missing_normalizer_is_refused(trained_normalized, tmp_path):
    model, _ = trained_normalized
    for source in (tmp_path / "model.zip", type(model).load(tmp_path / "model.zip")):
        with pytest.raises(policyport.InputError, match=r"trained under VecNormalize.*--no-normalizer"):
            policyport.export(source, tmp_path / "out")
    assert_acts_like(tmp_path / "model.zip", model, normalizer=False)


def test_a_live_model_and_its_environment_are_left_as_they_were(trained_normalized, tmp_path):
    model, env = trained_normalized
    model.policy.set_training_mode(True)
    count = env.obs_rms.count
    policyport.export(model, tmp_path / "out", env=env)
    assert (model.policy.training, env.training, env.obs_rms.count) == (True, True, count)


@pytest.mark.parametrize("form", ["no extension", "folder", "top folder", "in its folder", "prefixed"])
def test_a_checkpoint_as_users_have_it(form, saved, tmp_path):
    model, path = saved
    shutil.unpack_archive(path, tmp_path / "mon modèle")
    if form == "prefixed":
        edit(path, weights=lambda saved: {f"_orig_mod.{name}": value for name, value in saved.items()})
    sources = {
        "no extension": lambda: path.rename(tmp_path / "checkpoint"),
        "folder": lambda: tmp_path / "mon modèle",
        "top folder": lambda: (
            tmp_path / shutil.make_archive(tmp_path / "again", "zip", tmp_path, "mon modèle")
        ),
        "in its folder": lambda: (tmp_path / "run").mkdir() or path.rename(tmp_path / "run/model.zip").parent,
        "prefixed": lambda: tmp_path / "model",
    }
    assert_acts_like(sources[form](), model)


def test_shared_layers_and_settings_of_old_releases(saved):
    model, path = saved
    model.policy.mlp_extractor.value_net[0].load_state_dict(
        model.policy.mlp_extractor.policy_net[0].state_dict()
    )

    def as_before_1_8(saved):
        renamed = {
            "policy_net.0": "shared_net.0",
            "policy_net.2": "policy_net.0",
            "value_net.2": "value_net.0",
        }
        old = {name: value for name, value in saved.items() if "mlp_extractor" not in name}
        for new, before in renamed.items():
            old |= {
                f"mlp_extractor.{before}.{part}": saved[f"mlp_extractor.{new}.{part}"]
                for part in ("weight", "bias")
            }
        return old

    settings = {"net_arch": [16, {"pi": [16], "vf": [16]}], "sde_net_arch": None, "device": "cuda"}
    edit(path, lambda data: data.update(policy_kwargs=settings), as_before_1_8)
    assert_acts_like(path, model)


def test_code_in_fields_that_acting_does_not_need_is_ignored(saved, tmp_path):
    model, path = saved
    code = RunsCode(tmp_path / "ran")
    settings = pickled({"net_arch": [16, 16], "optimizer_class": code})
    edit(
        path,
        lambda data: data.update(lr_schedule=pickled(code), clip_range=pickled(code), policy_kwargs=settings),
    )
    assert_acts_like(path, model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "place", ["policy_class", "policy_kwargs", "observation_space", "weights", "normalizer"]
)
def test_code_that_acting_would_need_is_refused_by_name(place, saved, tmp_path):
    path, code, normalizer = saved[1], RunsCode(tmp_path / "ran"), None
    if place == "normalizer":
        (normalizer := tmp_path / "vecnormalize.pkl").write_bytes(pickle.dumps(code))
    elif place == "weights":
        edit(path, weights=lambda saved: code)
    else:
        edit(path, lambda data: data.update({place: pickled(code)}))
    with pytest.raises(policyport.InputError, match=r"mkdir.*--trust"):
        policyport.export(path, tmp_path / "out", normalizer=normalizer)
    assert not (tmp_path / "ran").exists()


def test_a_custom_extractor_needs_trust(tmp_path):
    make("PPO", policy_kwargs=custom_extractor()).save(tmp_path / "model.zip")
    with pytest.raises(policyport.InputError, match=r"class Attending.*--trust"):
        policyport.export(tmp_path / "model.zip", tmp_path / "out")


def test_nan_weights_and_a_wrong_environment_are_refused(saved, tmp_path):
    path = saved[1]
    with pytest.raises(policyport.InputError, match=r"CartPole-v1 returns Box.*\(4,\).*takes Box.*\(6,\)"):
        policyport.export(path, tmp_path / "out", env="CartPole-v1")
    edit(path, weights=lambda saved: saved | {"action_net.bias": torch.tensor([0, torch.nan])})
    with pytest.raises(policyport.InputError, match=r"NaN.*action_net\.bias"):
        policyport.export(path, tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "shape", "assumed"),
    [
        ({}, (40, 36, 3), True),
        ({"obs_shape": (3, 40, 36)}, (3, 40, 36), False),
        (
            {"env": lambda: Toy(spaces.Box(0, 255, (3, 40, 36), np.uint8), TORQUES), "episodes": 1},
            (3, 40, 36),
            False,
        ),
    ],
)
def test_the_image_layout(options, shape, assumed, tmp_path):
    model = make(
        "A2C",
        "CnnPolicy",
        Toy(IMAGE, TORQUES),
        policy_kwargs={"features_extractor_kwargs": {"features_dim": 8}},
    )
    model.save(tmp_path / "model.zip")
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    notes = assert_acts_like(tmp_path / "model.zip", model, image, normalizer=False, **options)
    assert ("channels-last" in notes) == assumed
    assert manifest_of(tmp_path / "bundle")["signature"]["inputs"][0]["dtype"] == "uint8"


@pytest.mark.parametrize("space", [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([3, 2], start=[-1, 4])])
def test_the_start_of_a_discrete_space_is_added_only_if_the_user_says_so(space, tmp_path):
    model, options = make("PPO", env=Toy(VECTOR, space)), {"env": Toy(VECTOR, space), "episodes": 1}
    assert open_facts(model, tmp_path, **options) == {"add_action_start": "false"}
    for adds in (False, True):
        policyport.export(model, tmp_path, settings={"add_action_start": adds}, **options)
        expected = model.predict(OBS, deterministic=True)[0] + (space.start if adds else 0)
        np.testing.assert_array_equal(policyport.load(tmp_path).act(OBS), expected)


def test_extra_outputs_are_the_models_own(tmp_path):
    model = make("PPO")
    policyport.export(model, tmp_path, outputs=["log_prob", "value", "logits"])
    result, obs = policyport.load(tmp_path).step(OBS), torch.tensor(OBS)[None]
    value, log_prob, _ = model.policy.evaluate_actions(obs, torch.tensor([result["action"]]))
    assert list(result) == ["action", "logits", "value", "log_prob"]
    assert (result["value"], result["log_prob"]) == pytest.approx((value.item(), log_prob.item()), abs=1e-5)
    np.testing.assert_allclose(
        result["logits"], model.policy.get_distribution(obs).distribution.logits[0].detach(), atol=1e-5
    )


def test_a_new_vec_normalize_never_passes_for_the_trained_one(trained_normalized, tmp_path):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    def factory():
        return VecNormalize(DummyVecEnv([lambda: Toy(VECTOR, TORQUES)]))

    model, env = trained_normalized
    with pytest.raises(policyport.InputError, match="has seen no observation"):
        policyport.export(tmp_path / "model.zip", tmp_path / "out", env=factory)
    env.save(tmp_path / "stats.pkl")
    used = factory()
    used.reset()
    assert_acts_like(tmp_path / "model.zip", model, seen=env.normalize_obs(OBS), env=used, episodes=1)


def test_a_vec_normalize_that_is_left_to_the_caller_is_not_built_in_too(trained_normalized, tmp_path):
    from stable_baselines3.common.vec_env import VecEnvWrapper

    class Own(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return self.venv.step_wait()

    model, env = trained_normalized
    env.save(tmp_path / "stats.pkl")
    assert_acts_like(tmp_path / "model.zip", model, env=Own(env), episodes=1, wrappers="leave")


def test_a_normalizer_that_is_built_in_is_not_left_to_the_caller_too(tmp_path):
    from gymnasium.wrappers import NormalizeObservation

    model = make("A2C", env=(env := NormalizeObservation(Toy()))).learn(20)
    report = policyport.export(model, tmp_path, env=env, episodes=1)
    assert ("normalizer-built-in" in codes_of(report), report.left_to_user) == (True, [])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Toy(VECTOR, spaces.Box(-1, 1, (2,))), r"accepts Box\(-1, 1.*gives Box\(\[-2, 0\], \[1, 10\]"),
        (Toy(spaces.Box(-99, 99, (6,)), TORQUES), r"returns Box\(-99, 99.*was trained on Box"),
    ],
)
def test_an_environment_with_other_bounds_is_refused_unless_the_user_vouches(env, message, saved):
    model, path = saved
    with pytest.raises(policyport.InputError, match=f"{message}.*--set ignore_bounds=true"):
        policyport.export(path, path.parent / "out", env=env)
    assert_acts_like(path, model, env=env, episodes=1, settings={"ignore_bounds": True})


def test_statistics_are_the_zips_own_only_if_the_two_were_saved_together(tmp_path):
    runs = {}
    for name in ("first", "second"):
        env = normalized(epsilon=1e-8 if name == "first" else 0.5)
        runs[name] = make("A2C", env=env).learn(5), env
        runs[name][0].save(tmp_path / f"{name}.zip")
        env.save(tmp_path / "vecnormalize.pkl")
    assert open_facts(tmp_path / "first.zip", tmp_path / "out") == {
        "normalizer": str(tmp_path / "vecnormalize.pkl")
    }
    model, env = runs["second"]
    assert_acts_like(tmp_path / "second.zip", model, seen=env.normalize_obs(OBS))


def test_a_normalizer_that_the_model_never_had_is_refused(saved, tmp_path):
    normalized().save(tmp_path / "stats.pkl")
    for options in ({"normalizer": tmp_path / "stats.pkl"}, {"env": normalized()}):
        with pytest.raises(policyport.InputError, match="trained without VecNormalize"):
            policyport.export(saved[1], tmp_path / "out", **options)


@pytest.mark.slow
def test_wrappers_in_other_processes_are_named(tmp_path):
    import gymnasium
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import SubprocVecEnv

    for wrap, left in (
        (Monitor, []),
        (gymnasium.wrappers.FlattenObservation, ["the wrappers FlattenObservation"]),
    ):
        env = SubprocVecEnv([lambda wrap=wrap: wrap(gymnasium.make("Pendulum-v1"))], start_method="fork")
        model = make("PPO", env=env)
        if left:
            with pytest.raises(policyport.InputError, match=r"FlattenObservation cannot be reached.*as env"):
                policyport.export(model, tmp_path)
        assert policyport.export(model, tmp_path, wrappers="leave" if left else None).left_to_user == left
        env.close()
    with pytest.raises(policyport.InputError, match=r"other processes.*env="):
        policyport.export(model, tmp_path)


def test_a_custom_policy_gets_all_its_weights(tmp_path):
    from stable_baselines3.common.policies import ActorCriticPolicy

    class WithActor(ActorCriticPolicy):
        def __init__(self, *arguments, **settings):
            super().__init__(*arguments, **settings)
            self.actor = self.action_net

    model = make("PPO", WithActor, Toy(VECTOR, TORQUES))
    model.save(tmp_path / "model.zip")
    assert_acts_like(tmp_path / "model.zip", model, trust=True, normalizer=False)


def test_defaults_of_release_1_0(tmp_path):
    """It put no layers after a custom extractor, and accepted squash_output without gSDE."""
    model = make("PPO", env=Toy(VECTOR, TORQUES), policy_kwargs=custom_extractor() | {"net_arch": []})
    model.policy_kwargs, model.policy._squash_output = custom_extractor() | {"squash_output": True}, True
    model.save(tmp_path / "model.zip")
    assert_acts_like(tmp_path / "model.zip", model, trust=True, normalizer=False)


def save_as_the_zoo_does(model, folder, settings):
    pairs = "".join(f"  - - {name}\n    - {value}\n" for name, value in settings.items())
    (folder / "Toy-v0").mkdir()
    (folder / "Toy-v0/config.yml").write_text(f"!!python/object/apply:collections.OrderedDict\n-{pairs[1:]}")
    model.save(folder / "Toy-v0.zip")
    return folder / "Toy-v0.zip"


def test_the_zoos_frame_stack_is_built_in_behind_its_normalizer(tmp_path):
    from stable_baselines3.common.vec_env import VecFrameStack

    env = VecFrameStack(normalized(), 3)
    model, env.venv.training = make("PPO", env=env), False
    source = save_as_the_zoo_does(model, tmp_path, {"frame_stack": 3, "normalize": "true"})
    env.venv.save(tmp_path / "Toy-v0/vecnormalize.pkl")
    policyport.export(source, tmp_path / "out")
    policy, stacked = policyport.load(tmp_path / "out"), env.reset()
    for _ in range(5):
        expected = model.predict(stacked, deterministic=True)[0]
        np.testing.assert_allclose(policy.act(env.venv.get_original_obs()[0]), expected[0], atol=1e-5)
        stacked = env.step(expected)[0]


def test_what_only_the_zoos_config_shows_is_not_dropped(tmp_path):
    settings = {
        "env_wrapper": "- sb3_contrib.common.wrappers.TimeFeatureWrapper",
        "frame_stack": 2,
        "normalize": "'{''norm_obs'': True, ''norm_reward'': False}'",
    }
    source = save_as_the_zoo_does(make("SAC", env=Toy(VECTOR, TORQUES)), tmp_path, settings)
    with pytest.raises(policyport.InputError, match="trained under VecNormalize"):
        policyport.export(source, tmp_path / "out", wrappers="leave")
    with pytest.raises(policyport.InputError, match=r"Pass it with --env.*--wrappers leave"):
        policyport.export(source, tmp_path / "out", normalizer=False)
    report = policyport.export(source, tmp_path / "out", normalizer=False, wrappers="leave")
    assert {"the wrappers TimeFeatureWrapper", "the wrappers VecFrameStack(2)"} < set(report.left_to_user)

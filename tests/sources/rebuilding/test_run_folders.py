"""Runs as users really keep them, wrong ones too. PyTorch alone writes their layouts."""

import os
import pickle
import shutil

import numpy as np
import onnx
import pytest
import torch
import yaml
from torch import nn

import policyport
from tests.support import assert_same_action, codes_of, manifest_of, open_facts, snapshot

OBS = np.float32([0.5, -7, 3, 20])
MEAN, STD = torch.tensor([[1.0, -2, 0, 4]]), torch.tensor([[2.0, 0.5, 0.02, 3]])
STATISTICS = {"_mean": MEAN, "_var": STD**2, "_std": STD, "count": torch.tensor(9)}
POLICY = {"class_name": "ActorCritic", "actor_hidden_dims": [8, 8], "activation": "tanh"}


def mlp(activation=nn.Tanh, outputs=2):
    return nn.Sequential(nn.Linear(4, 8), activation(), nn.Linear(8, 8), activation(), nn.Linear(8, outputs))


class Run:
    """A run folder of rsl_rl 2 under Isaac Lab."""

    def __init__(self, folder):
        torch.manual_seed(0)
        self.folder, self.file, self.config = folder, folder / "model_50.pt", folder / "params/agent.yaml"
        self.policy = nn.ModuleDict({"actor": mlp(), "critic": mlp(outputs=1)})
        self.config.parent.mkdir(parents=True)
        self.configure()
        self.save()

    def configure(self, **changed):
        self.config.write_text(yaml.dump({"empirical_normalization": True, "policy": POLICY | changed}))

    def save(self, more=(), **beside):
        model = {"std": torch.ones(2), **self.policy.state_dict(), **dict(more)}
        saved = {"model_state_dict": model, "obs_norm_state_dict": STATISTICS, "iter": 50, "infos": None}
        torch.save(saved | beside, self.file)

    def assert_exported(self, out):
        with torch.no_grad():
            expected = self.policy["actor"]((torch.tensor(OBS) - MEAN) / (STD + 0.01))[0]
        assert_same_action(policyport.load(out).act(OBS), expected.numpy())


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_folder_gives_its_latest_checkpoint(run, out):
    torch.save(
        {"model_state_dict": {"actor.0.weight": torch.ones(1)}, "iter": 9, "infos": None},
        run.folder / "model_9.pt",
    )
    report = policyport.export(run.folder, out)
    run.assert_exported(out)
    assert manifest_of(out)["source"]["file"] == "model_50.pt"
    assert report.coverage.startswith("Witness: policyport's reading of the files.")
    facts = policyport.inspect(run.folder)
    assert (facts["kind"], facts["model_state_dict.actor.4.weight"]) == ("an rsl_rl policy", "(2, 8)")


def test_a_config_as_editors_and_isaac_lab_write_it(run, out):
    text = """# a comment
empirical_normalization: yes
seed: ${unresolved}
range: !!python/object/apply:builtins.slice [1]
policy: !!python/object:cfg.Policy
  actor_hidden_dims: !!python/tuple [8, 8]
  activation: Tanh  # was elu
"""
    run.config.unlink()
    (run.folder / "elsewhere.yml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert not policyport.export(run.file, out, config=run.folder / "elsewhere.yml").warnings
    run.assert_exported(out)


def test_the_pickled_configs_of_genesis(run, out):
    run.config.unlink()
    training = {"policy": POLICY | {"actor_hidden_dims": (8, 8)}, "hook": Exploit(run.folder / "ran")}
    (run.folder / "cfgs.pkl").write_bytes(pickle.dumps([{}, {}, {}, {}, training]))
    assert not policyport.export(run.folder, out).warnings
    run.assert_exported(out)
    assert not (run.folder / "ran").exists()


def test_isaac_labs_unset_switch_counts_before_the_older_one(run, out):
    run.configure(actor_obs_normalization={})
    run.save(obs_norm_state_dict=None)
    policyport.export(run.folder, out)
    assert_same_action(policyport.load(out).act(OBS), run.policy["actor"](torch.tensor(OBS)).detach().numpy())


def test_without_a_config_the_activation_is_asked_for(run, out):
    run.config.unlink()
    assert open_facts(run.file, out) == {"activation": "elu"}
    assert not policyport.export(run.file, out, settings={"activation": "tanh"}).warnings
    run.assert_exported(out)


def test_the_old_format_of_torch_save(run, out):
    torch.save(torch.load(run.file), run.file, _use_new_zipfile_serialization=False)
    policyport.export(run.file, out)
    run.assert_exported(out)


def test_an_exported_file_without_the_normaliser(run, out):
    (run.folder / "exported").mkdir()
    torch.jit.script(run.policy["actor"]).save(run.folder / "exported/policy.pt")
    (run.folder / "exported/policy.onnx").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    run.configure(class_name="MyActorCritic")
    assert open_facts(run.file, out) == {"stock_class": None}  # which the exported file cannot show
    with pytest.raises(policyport.InputError, match=r"What MyActorCritic computes.*live object"):
        policyport.export(run.file, out, settings={"stock_class": False})
    report = policyport.export(run.file, out, settings={"stock_class": True})
    run.assert_exported(out)
    assert "own-export-lacks-normalizer" in codes_of(report)
    assert any("Did not use the run's own exported/policy.onnx" in note for note in report.notes)


class Exploit:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def _brax_pickle(run):
    run.file.write_bytes(pickle.dumps(({"summed_variance": Exploit(run.folder / "ran")}, {})))


FAULTS = {
    "other widths": (lambda run: run.configure(actor_hidden_dims=[8, 16]), "another run's"),
    "a recurrent config": (lambda run: run.configure(class_name="ActorCriticRecurrent"), "another run's"),
    "a student's config": (
        lambda run: run.config.write_text("policy: {student_hidden_dims: [8, 8]}"),
        "another run's",
    ),
    "no normaliser": (
        lambda run: run.save(obs_norm_state_dict=None),
        "empirical_normalization, line 1, is True",
    ),
    "another framework": (
        lambda run: run.config.write_text("params: {network: {name: x}}"),
        "no config of rsl_rl",
    ),
    "broken yaml": (lambda run: run.config.write_text("a: 1\n\tb: 2"), "not valid YAML, in line 2"),
    "unresolved": (
        lambda run: run.configure(activation="${..usual}"),
        r"policy.activation .* does not resolve",
    ),
    "a circle": (lambda run: run.configure(activation="${.activation}"), "does not resolve"),
    "unknown activation": (lambda run: run.configure(activation="snake"), "Unknown activation 'snake'"),
    "an empty activation": (lambda run: run.configure(activation=""), r"line \d, has an empty name"),
    "a pointer": (lambda run: run.file.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
    "truncated": (lambda run: run.file.write_bytes(run.file.read_bytes()[:900]), "truncated"),
    "code": (lambda run: run.save(infos=Exploit(run.folder / "ran")), "would run code"),
    "code for Brax": (lambda run: (_brax_pickle(run), run.config.unlink()), "would run code"),
    "an encoder": (
        lambda run: run.save({"encoder.0.weight": torch.ones(3, 3)}),
        r"encoder\.0\.weight.*live object",
    ),
    "an estimator": (
        lambda run: run.save(estimator_state_dict={"w": torch.ones(3)}),
        r"estimator_state_dict\.w",
    ),
    "a layer norm": (lambda run: run.save({"actor.1.weight": torch.ones(8)}), r"actor\.1\.weight"),
    "layers that do not chain": (
        lambda run: run.save({"actor.2.weight": torch.ones(8, 5)}),
        "sizes .* disagree",
    ),
    "a short bias": (lambda run: run.save({"actor.2.bias": torch.ones(5)}), "sizes .* disagree"),
    "a short normaliser": (
        lambda run: run.save(obs_norm_state_dict={k: torch.ones(1, 3) for k in STATISTICS}),
        "is for 3 numbers",
    ),
    "a std that the config lacks": (
        lambda run: (
            run.configure(state_dependent_std=False),
            run.save(model_state_dict=run.policy.state_dict()),
        ),
        "state_dependent_std is false",
    ),
    "NaN": (lambda run: run.save({"actor.2.bias": torch.full((8,), torch.nan)}), "NaN"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_input_is_named_and_nothing_is_lost(fault, run, out):
    out.mkdir()
    spoil, named = FAULTS[fault]
    spoil(run)
    with pytest.raises(policyport.InputError, match=named):
        policyport.export(run.file if "Brax" in fault else run.folder, out)
    assert not snapshot(out)
    assert not (run.folder / "ran").exists()


def test_groups_come_in_the_configs_order_and_need_their_sizes(run, out):
    run.config.write_text(yaml.dump({"policy": POLICY, "obs_groups": {"policy": ["joints", "command"]}}))
    for sizes, named in ((None, "observation_groups=joints"), ("joints:3,command:2", r"3 \+ 2")):
        with pytest.raises(policyport.InputError, match=named):
            policyport.export(run.file, out, settings=sizes and {"observation_groups": sizes})
    policyport.export(run.file, out, settings={"observation_groups": "command:1, joints:3, critic:9"})
    joined = policyport.load(out).act({"joints": OBS[:3], "command": OBS[3:]})
    assert_same_action(
        joined, run.policy["actor"]((torch.tensor(OBS) - MEAN) / (STD + 0.01))[0].detach().numpy()
    )


@pytest.mark.parametrize(
    "output",
    [
        "__import__('os').mkdir('ran')",
        "ACTIONS.__class__",
        "[ACTIONS] * 10**9",
        "9**9**9 * ACTIONS",
        "tanh(ACTIONS",
    ],
)
def test_an_expression_is_never_run(output, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = {f"net_container.{name}": x for name, x in mlp().state_dict().items()}
    torch.save({"policy": weights}, "best_agent.pt")
    network = [{"name": "net", "input": "STATES", "layers": [8, 8], "activations": "tanh"}]
    policy = {"class": "DeterministicMixin", "network": network, "output": output}
    (tmp_path / "agent.yaml").write_text(yaml.dump({"models": {"policy": policy}}))
    with pytest.raises(policyport.InputError):
        policyport.export("best_agent.pt", out)
    assert not (tmp_path / "ran").exists()


def test_a_retyped_module_takes_weights_and_normaliser_from_the_checkpoint(run, out):
    assert open_facts(mlp(), out, weights=run.file, obs_shape=4) == {"normalizer": None}
    report = policyport.export(mlp(), out, weights=run.file, normalizer=run.file, obs_shape=4)
    assert "weights-matched-by-order" in codes_of(report)
    run.assert_exported(out)
    with pytest.raises(policyport.InputError, match="lacks weights"):
        policyport.export(mlp()[:3], out, weights=run.file, obs_shape=4)


def test_layers_of_one_shape_are_matched_by_order_only_if_the_user_says_so(tmp_path, out):
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.second, self.first = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, obs):
            return self.second(self.first(obs).tanh())

    actor = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    weights = {"std": torch.ones(4), **nn.ModuleDict({"actor": actor}).state_dict()}
    torch.save({"model_state_dict": weights, "iter": 1, "infos": None}, tmp_path / "model_1.pt")
    asked = open_facts(Backwards(), out, weights=tmp_path / "model_1.pt", obs_shape=4)
    assert asked == {"layers_in_order": "true"}


def test_weights_are_the_students_and_not_the_teachers(tmp_path, out):
    student, teacher = (nn.ModuleDict({"mlp": mlp()}) for _ in range(2))
    torch.save(
        {"teacher_state_dict": teacher.state_dict(), "student_state_dict": student.state_dict()},
        tmp_path / "m.pt",
    )
    torch.save(STATISTICS, tmp_path / "statistics.pt")
    retyped = nn.Sequential()
    retyped.add_module("mlp", mlp())
    policyport.export(
        retyped, out, weights=tmp_path / "m.pt", normalizer=tmp_path / "statistics.pt", obs_shape=4
    )
    expected = student["mlp"]((torch.tensor(OBS) - MEAN) / (STD + 0.01))[0]
    assert_same_action(policyport.load(out).act(OBS), expected.detach().numpy())


def test_the_metadata_of_an_onnx_source_is_kept(out, tmp_path):
    graph = "g (float[B, 4] obs) => (float[B, 4] actions) {actions = Tanh(obs)}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {graph}')
    metadata = {"joint_names": "hip,knee", "run_path": "<b>a</b>\n"}
    onnx.helper.set_model_props(model, metadata)
    policyport.export(model, out)
    policyport.export(out, tmp_path / "more", to=["tflite"], opset=15)
    for bundle in (out, tmp_path / "more"):
        assert manifest_of(bundle)["metadata"] == metadata
        assert (
            metadata.items()
            < {x.key: x.value for x in onnx.load(bundle / "policy.onnx").metadata_props}.items()
        )


def test_an_unknown_option_is_named_and_asked_about(run, out):
    run.configure(output_scale=2.0, dropout=0.1, unset=None, actor_obs_normalization={})
    with pytest.raises(
        policyport.MissingFacts, match=r"policy\.dropout, line \d+; policy\.output_scale, line \d+\. Correct"
    ):
        policyport.export(run.folder, out)
    with pytest.raises(policyport.InputError, match=r"know: policy\.output_scale, line"):
        policyport.export(run.folder, out, settings={"unused_options": "dropout"})
    policyport.export(run.folder, out, settings={"unused_options": "dropout, output_scale"})
    run.assert_exported(out)


def test_crelu_is_asked_about_where_the_config_may_be_of_release_1(run, out):
    run.config.write_text(yaml.dump({"policy": {"activation": "crelu"}}))
    assert open_facts(run.file, out) == {"activation": None}


@pytest.mark.parametrize("names", [("encoder.0", "mlp.0", "mlp.2"), ("net.0", "net.3", "net.6"), None])
def test_nothing_is_asked_of_a_model_that_cannot_be_rebuilt(names, run, out):
    run.config.unlink()
    run.save({"encoder.0.weight": torch.ones(3, 3)})
    configs = [None]
    if names:
        weights = {f"{name}.{part}": x for name in names for part, x in nn.Linear(4, 4).state_dict().items()}
        torch.save({"policy": {"log_std_parameter": torch.zeros(4), **weights}}, run.file)
        configs.append(run.folder / "ppo.yaml")
        configs[1].write_text("models: {policy: {hiddens: [4, 4], hidden_activation: [relu, relu]}}")
    for config in configs:
        with pytest.raises(policyport.InputError, match=r"no layer was found for.*live object") as caught:
            policyport.export(run.file, out, config=config)
        assert not isinstance(caught.value, policyport.MissingFacts)


def test_the_environments_action_scale_is_left_to_the_user(run, out):
    (run.folder / "params/env.yaml").write_text(
        "actions:\n  a: {class_type: 'isaaclab.envs.mdp:A', scale: 2}"
    )
    (job,) = policyport.export(run.folder, out).left_to_user
    assert "scale and offset" in job
    assert "--controller params/env.yaml" in job


class TwoOutputs(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.actor = actor

    def forward(self, obs):
        return 9 * obs.sum(1), self.actor(obs)


@pytest.fixture
def published(run):
    """The run as it is often published: its exported files and its params, with no checkpoint."""
    run.file.unlink()
    (run.folder / "exported").mkdir()
    run.config.write_text(yaml.dump({"policy": POLICY, "clip_actions": 0.25}))
    linear = run.policy["actor"] = nn.Linear(4, 2, bias=False)
    linear.weight.data = torch.tensor([[0.25, 0, 0, 0], [0, 1, 0, 0]])
    torch.jit.script(linear).save(run.folder / "exported/policy.pt")
    graph = "g (float[1, 4] obs) => (float[1, 2] actions) <float[4, 2] w = {0.25, 0, 0, 1, 0, 0, 0, 0}>"
    text = f'<ir_version: 8, opset_import: ["" : 18]> {graph} {{actions = MatMul(obs, w)}}'
    onnx.save(onnx.parser.parse_model(text), run.folder / "exported/policy.onnx")
    return run


@pytest.mark.parametrize("given", ["", "exported", "exported/policy.pt"])
def test_an_exported_file_gets_its_runs_clip(given, published, out):
    report = policyport.export(published.folder / given, out)
    assert_same_action(policyport.load(out).act(OBS), np.float32([0.125, -0.25]))
    assert {"run-clip-built-in", "action-scale"} <= set(codes_of(report))
    assert manifest_of(out)["source"]["file"] == ("policy.pt" if given.endswith(".pt") else "policy.onnx")


def test_only_the_action_of_a_file_in_a_run_is_clipped(published, out):
    file = published.folder / "exported/policy.pt"
    torch.jit.script(TwoOutputs(published.policy["actor"])).save(file)
    assert open_facts(file, out) == {"action": None}
    policyport.export(file, out, settings={"action": "1"})
    outputs = policyport.load(out).step(OBS)
    assert_same_action(outputs["action"], np.float32([0.125, -0.25]))
    assert outputs["output_0"] == pytest.approx(9 * OBS.sum())
    with pytest.raises(policyport.InputError, match=r"clip_actions .* no --head tanh"):
        policyport.export(published.folder, out, head="tanh")
    policyport.export(shutil.copy(published.folder / "exported/policy.onnx", out.parent), out)
    assert_same_action(policyport.load(out).act(OBS), np.float32([0.125, -7]))


def test_an_exported_file_gets_the_clips_of_rl_games_wrapper(published, out):
    published.config.write_text("params: {env: {clip_observations: 0.4, clip_actions: 0.3}}")
    policyport.export(published.folder, out)
    assert_same_action(policyport.load(out).act(OBS), np.float32([0.1, -0.3]))


def test_the_runs_clip_comes_before_a_controllers_last_action_and_scale(published, out):
    controller = {
        "period": 0.02,
        "default_position": [1, 1],
        "observation": [{"name": "last_action"}, {"name": "joint_velocity"}],
        "action": {"scale": 2},
    }
    (file := published.folder / "controller.yaml").write_text(yaml.dump(controller))
    graph = "g (float[1, 4] obs) => (float[1, 2] actions) <float[4, 2] w = {1, 0, 0, 1, 1, 0, 0, 1}>"
    text = f'<ir_version: 8, opset_import: ["" : 18]> {graph} {{actions = MatMul(obs, w)}}'
    onnx.save(onnx.parser.parse_model(text), published.folder / "exported/policy.onnx")
    assert "action-scale" not in codes_of(policyport.export(published.folder, out, controller=file))
    policy = policyport.load(out)
    still = {"orientation": [1, 0, 0, 0], "angular_velocity": [0] * 3, "command": [0] * 3}
    still["joint_position"] = [0, 0]
    for speed, targets in (([3, -3], [1.5, 0.5]), ([-0.25, 0.375], [1, 1.25])):
        readings = {name: np.float32(x) for name, x in (still | {"joint_velocity": speed}).items()}
        assert_same_action(policy.act(readings), np.float32(targets))


def test_a_deployments_folder_has_its_file_beside_its_settings(tmp_path, out):
    folder, network = tmp_path / "deployed", mlp()
    folder.mkdir()
    torch.jit.script(network).save(folder / "h1_policy.pt")
    (folder / "h1_env.yaml").write_text("actions:\n  legs: {class_type: isaaclab.envs}")
    assert "--controller h1_env.yaml" in policyport.export(folder, out).left_to_user[0]
    assert_same_action(policyport.load(out).act(OBS), network(torch.tensor(OBS)).detach().numpy())

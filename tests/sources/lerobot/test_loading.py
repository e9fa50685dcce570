"""What is read from LeRobot's files, what is asked for, and what is refused. Most of it needs no tracing."""

import json
import shutil
import socket

import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler
from lerobot import processor
from lerobot.policies.act.modeling_act import ACTPolicy
from safetensors.torch import load_file, save_file

import policyport
from policyport import InputError
from policyport.contract import spaces
from policyport.contract.facts import Facts
from policyport.contract.reference import ReferenceInput
from policyport.sources import registry
from policyport.sources.base import Options
from tests.sources.lerobot.policies import LEFT, SCENE, STATE, assert_acts_like, edit_json, trained
from tests.support import assert_same_action, codes_of, open_facts

OBSERVATION = {STATE: np.float32([0.1, 0.7, 0.4]), SCENE: np.float32([1, 0, 0.5, -1])}


def assert_read_as(original, source, obs=OBSERVATION, settings=None, **options):
    options = Options(facts=Facts(settings), **options)
    loaded = registry.load(registry.locate(source), options)
    assert not options.facts.open
    action = loaded.reference(ReferenceInput({key: x[None] for key, x in obs.items()})).action
    assert_same_action(action[0].numpy(), original.play([obs])[0])


def test_a_run_folder_gives_its_last_checkpoint(tmp_path):
    original, checkpoints = trained(), tmp_path / "run/checkpoints"
    trained(dim_model=8).save(checkpoints / "900/pretrained_model")
    original.save(checkpoints / "1000/pretrained_model")
    assert_read_as(original, tmp_path / "run")
    (checkpoints / "last").symlink_to("900")
    assert_read_as(trained(dim_model=8), tmp_path / "run")
    for path in ("1000", "1000/pretrained_model/model.safetensors", "1000/pretrained_model/config.json"):
        assert_read_as(original, checkpoints / path)


def test_a_run_gives_the_averaged_weights_that_lerobot_evaluates(publish, tmp_path):
    averaged, last, step = trained(), trained(dim_model=8), tmp_path / "files/checkpoints/100"
    averaged.save(step / "pretrained_model_ema")
    last.save(step / "pretrained_model")
    publish("someone/still_training")
    for source in (step, tmp_path / "files", "someone/still_training"):
        assert_read_as(averaged, source)
    assert_read_as(last, step / "pretrained_model")
    assert "averaged-weights-beside" in codes_of(registry.load(step / "pretrained_model", Options()))


def test_a_hub_id(publish, tmp_path):
    original = trained()
    original.save(tmp_path / "files")
    publish("someone/act_so101")
    assert_read_as(original, "someone/act_so101")
    assert_read_as(original, ACTPolicy.from_pretrained("someone/act_so101"))


def test_a_checkpoint_from_a_gpu_with_a_pretrained_backbone_downloads_nothing(tmp_path, monkeypatch):
    original = trained(shapes={STATE: (3,), LEFT: (3, 32, 32)})
    original.save(tmp_path)
    trained_so = {
        "device": "cuda",
        "use_amp": True,
        "pretrained_backbone_weights": "ResNet18_Weights.IMAGENET1K_V1",
    }
    edit_json(tmp_path / "config.json", lambda config: config.update(trained_so))
    edit_json(tmp_path / "policy_preprocessor.json", lambda x: x["steps"][2]["config"].update(device="cuda"))
    monkeypatch.setattr(socket, "socket", None)
    assert_read_as(original, tmp_path, {STATE: OBSERVATION[STATE], LEFT: np.full((32, 32, 3), 99, np.uint8)})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_as_an_editor_saves_them(encoding, tmp_path):
    original = trained()
    for file in original.save(tmp_path).glob("*.json"):
        file.write_text(file.read_text().replace("\n", "\r\n"), encoding)
    assert_read_as(original, tmp_path)


def test_a_live_policy_takes_its_folders_processors_only_while_its_weights_are_the_folders(tmp_path):
    original = trained()
    live = ACTPolicy.from_pretrained(original.save(tmp_path))
    assert_read_as(original, live)
    for policy in (live, original.policy):
        policy.model.action_head.bias.data += 1
        with pytest.raises(InputError, match=r"\(policy, preprocessor, postprocessor\)"):
            registry.load(policy, Options())
    assert_read_as(original, live, config=tmp_path)


def drop_statistics(folder, prefix):
    (file,) = folder.glob("policy_preprocessor*.safetensors")
    save_file({name: x for name, x in load_file(file).items() if not name.startswith(prefix)}, file)


def dataset_file(original, folder):
    stats = {
        key: {name: np.asarray(x).tolist() for name, x in found.items()}
        for key, found in original.pre.steps[-1].stats.items()
    }
    (folder / "stats.json").write_text(json.dumps(stats))
    return folder / "stats.json"


def test_missing_statistics_are_asked_for(tmp_path):
    original, out = trained(), tmp_path / "out"
    drop_statistics(saved := original.save(tmp_path / "saved"), STATE)
    with pytest.raises(policyport.MissingFacts, match=f"normalises {STATE}, and the statistics"):
        policyport.export(saved, out)
    policyport.export(saved, out, normalizer=dataset_file(original, tmp_path))
    assert_acts_like(original, out)

    del original.pre.steps[-1].stats[STATE]
    original.pre.steps[-1].to()
    assert_read_as(original, saved, settings={"normalizer": False}, normalizer=False)
    with pytest.raises(InputError, match=f"lacks a finite mean and std of {STATE}"):
        policyport.export(saved, out, normalizer=dataset_file(original, tmp_path))
    with pytest.raises(InputError, match="no statistics are missing"):
        policyport.export(trained().live, out, normalizer=False)


def test_a_datasets_statistics_are_renamed_as_in_training(tmp_path):
    original = trained()
    original.pre.steps[0].rename_map = {"observation.joints": STATE}
    drop_statistics(saved := original.save(tmp_path / "saved"), STATE)
    file = dataset_file(original, tmp_path)
    edit_json(file, lambda stats: stats.update({"observation.joints": stats.pop(STATE)}))
    obs = {"observation.joints": OBSERVATION[STATE], SCENE: OBSERVATION[SCENE]}
    assert_read_as(original, saved, obs, normalizer=file)


def test_a_camera_may_have_had_imagenets_statistics(tmp_path):
    original = trained(shapes={STATE: (3,), LEFT: (3, 32, 32)})
    drop_statistics(saved := original.save(tmp_path / "saved"), LEFT)
    file, obs = (
        dataset_file(original, tmp_path),
        {STATE: OBSERVATION[STATE], LEFT: np.full((32, 32, 3), 9, "u1")},
    )
    assert open_facts(saved, tmp_path / "out", normalizer=file) == {"use_imagenet_stats": "true"}
    (saved / "train_config.json").write_text('{"dataset": {"use_imagenet_stats": false}}')
    assert_read_as(original, saved, obs, normalizer=file)


def test_the_old_format_keeps_its_statistics_unless_it_was_never_given_any(tmp_path):
    original, weights = trained(), tmp_path / "model.safetensors"
    original.policy.save_pretrained(tmp_path)
    assert "normalizer" in open_facts(tmp_path, tmp_path / "out")
    modules = {
        STATE: "normalize_inputs.buffer_observation_state",
        "action": "unnormalize_outputs.buffer_action",
    }
    stats = original.pre.steps[-1].stats
    old = {
        f"{module}.{name}": stats[key][name] for key, module in modules.items() for name in ("mean", "std")
    }
    save_file(load_file(weights) | old, weights)
    assert_read_as(original, tmp_path)
    assert "old-format" in codes_of(registry.load(tmp_path, Options()))
    save_file(load_file(weights) | {f"{modules['action']}.std": torch.full((3,), torch.inf)}, weights)
    assert "normalizer" in open_facts(tmp_path, tmp_path / "out")


def test_fields_whose_default_changed_are_asked_for_where_they_matter(tmp_path):
    trained("diffusion", horizon=16, n_action_steps=8).save(saved := tmp_path / "saved")
    absent = ("horizon", "n_action_steps", "use_group_norm", "crop_ratio", "kernel_size")
    edit_json(saved / "config.json", lambda config: [config.pop(key) for key in absent])
    assert open_facts(saved, tmp_path / "out") == {"horizon": "16", "n_action_steps": "8"}
    loaded = registry.load(saved, Options(facts=Facts({"horizon": 16, "n_action_steps": 5})))
    assert (loaded.steps[-1].length, loaded.steps[-1].played) == (15, 5)


@pytest.mark.parametrize(
    ("name", "fix"), [("horizon", "Leave it out"), ("n_action_steps", "Set chunk_steps")]
)
def test_a_field_that_the_config_has_cannot_be_set(name, fix, tmp_path):
    for original in (trained(), trained("diffusion")):
        for source in (original.live, original.save(tmp_path / original.policy.name)):
            with pytest.raises(InputError, match=fix):
                registry.load(source, Options(facts=Facts({name: 4})))


def test_a_step_of_ones_own_gets_the_features_that_the_network_does_not_read():
    class LessEffort(processor.IdentityProcessorStep):
        def __call__(self, transition):
            seen = transition["observation"]
            return {**transition, "observation": seen | {STATE: seen[STATE] - seen.get(effort, 0)}}

    effort = "observation.effort"
    original = trained(shapes={STATE: (3,), SCENE: (4,), effort: (3,)})
    original.pre.steps.append(LessEffort())
    assert_read_as(original, original.live, OBSERVATION | {effort: np.float32([3, -2, 1])})


def test_a_trace_shows_that_a_step_picks_only_the_first_joints():
    original = trained()
    original.pre.steps.insert(0, processor.JointReorderProcessorStep(observation_indices={STATE: [0, 1, 2]}))
    recorded = {"obs_observation_state": np.zeros((1, 6), np.float32)}
    loaded = registry.load(original.live, Options(recorded=recorded))
    assert spaces.leaves(loaded.preprocessing.space)[STATE,].shape == (6,)


def test_relative_actions_under_their_first_name(tmp_path):
    original = trained()
    relative = processor.RelativeActionsProcessorStep(enabled=True)
    original.pre.steps.insert(-1, relative)
    original.post.steps.append(processor.AbsoluteActionsProcessorStep(enabled=True, relative_step=relative))
    file = original.save(tmp_path) / "policy_preprocessor.json"
    file.write_text(file.read_text().replace("relative_actions_processor", "delta_actions_processor"))
    assert_read_as(original, tmp_path)


def test_a_field_that_lerobot_lacks_is_asked_about(tmp_path):
    original = trained()
    edit_json(original.save(tmp_path) / "config.json", lambda config: config.update(smoothing=0.5))
    assert "unused_options" in open_facts(tmp_path, tmp_path / "out")
    assert_read_as(original, tmp_path, settings={"unused_options": "smoothing"})


def without_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.action_head.bias"]
    save_file(weights, folder / "model.safetensors")


def only_shards(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model_fsdp_0")


def with_step(**entry):
    return lambda folder: edit_json(folder / "policy_preprocessor.json", lambda x: x["steps"].append(entry))


def with_config(**values):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(values))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_a_weight, "lacks weights that acting uses: model.action_head.bias"),
        (only_shards, "lerobot-convert-dcp"),
        (with_config(dim_model=2**14), "limit is 2 GiB"),
        (with_config(dim_model=32), "does not fit this network"),
        (with_config(n_encoder_layers=10**9), "the limit is 256"),
        (with_config(n_action_steps=7), "not a valid config"),
        (with_step(registry_name="tokenizer_processor"), "TokenizerProcessorStep cannot be built in"),
        (with_step(registry_name="my_step"), "my_step, which is not LeRobot's"),
        (with_step(**{"class": "subprocess.Popen", "config": {"args": "true"}}), "--trust"),
        (with_step(registry_name="relative_actions_processor", config={"enabled": True}), "Enable both"),
        (with_step(registry_name="to_batch_processor", state_file="../x"), "not a valid pipeline"),
        (
            lambda folder: (folder / "policy_postprocessor.json").unlink(),
            "policy_postprocessor.json does not",
        ),
        (
            lambda folder: shutil.copy(folder / "config.json", folder / "model.safetensors"),
            "truncated or damaged",
        ),
    ],
)
def test_a_damaged_folder_is_refused(damage, message, tmp_path):
    damage(trained().save(tmp_path))
    with pytest.raises(InputError, match=message):
        policyport.export(tmp_path, tmp_path / "out")


def test_what_is_not_built_in_is_refused_by_name(tmp_path):
    def refusal(original, **options):
        with pytest.raises(InputError) as caught:
            policyport.export(original.live, tmp_path, **options)
        return str(caught.value)

    assert "ensemble does not apply to LeRobot's Diffusion" in refusal(
        trained("diffusion"), settings={"ensemble": 0}
    )
    assert "a chunk has 6 actions" in refusal(trained(), settings={"chunk_steps": 7})
    assert "not chunks" in refusal(trained(), train="imitation")
    solver, augmenting = trained("diffusion"), trained()
    solver.policy.diffusion.noise_scheduler = DPMSolverMultistepScheduler()
    assert "DPMSolverMultistepScheduler" in refusal(solver)
    augmenting.pre.steps.append(processor.ImageAugmentationProcessorStep())
    assert "ImageAugmentationProcessorStep" in refusal(augmenting)

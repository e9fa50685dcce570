"""Small LeRobot policies, and LeRobot's own way to act with them."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference
from lerobot.processor import AbsoluteActionsProcessorStep, RelativeActionsProcessorStep, bind_relative_anchor

import policyport
from tests.support import assert_same_action

STATE, SCENE = "observation.state", "observation.environment_state"
LEFT, RIGHT = "observation.images.left", "observation.images.right"
SMALL = {
    "act": {
        "chunk_size": 6,
        "n_action_steps": 3,
        "dim_model": 16,
        "n_heads": 2,
        "dim_feedforward": 16,
        "n_encoder_layers": 1,
        "n_vae_encoder_layers": 1,
        "latent_dim": 4,
    },
    "diffusion": {
        "horizon": 8,
        "n_action_steps": 3,
        "down_dims": (8,),
        "n_groups": 2,
        "diffusion_step_embed_dim": 8,
        "num_inference_steps": 4,
        "spatial_softmax_num_keypoints": 4,
        "beta_schedule": "linear",
    },
    "vqbet": {
        "n_obs_steps": 2,
        "action_chunk_size": 3,
        "crop_shape": (33, 33),
        "vqvae_n_embed": 4,
        "vqvae_embedding_dim": 8,
        "vqvae_enc_hidden_dim": 8,
        "gpt_n_layer": 1,
        "gpt_n_head": 2,
        "gpt_input_dim": 16,
        "gpt_output_dim": 16,
        "gpt_hidden_dim": 16,
        "bet_softmax_temperature": 1.0,
    },
}


@dataclass
class Trained:
    policy: object
    pre: object
    post: object

    @property
    def live(self):
        return self.policy, self.pre, self.post

    def save(self, folder):
        for part in self.live:
            part.save_pretrained(folder)
        return folder

    def with_relative_actions(self):
        relative = RelativeActionsProcessorStep(True, ["gripper"], ["shoulder", "elbow", "gripper.pos"])
        self.pre.steps.insert(-1, relative)
        self.post.steps.insert(1, AbsoluteActionsProcessorStep(True, relative))
        return self

    def play(self, observations):
        """The actions of one episode, as LeRobot's own scripts get them."""
        bind_relative_anchor(self.policy, self.pre)
        for part in self.live:
            part.reset()
        batches = (prepare_observation_for_inference(dict(x), torch.device("cpu")) for x in observations)
        return [self.post(self.policy.select_action(self.pre(batch)))[0].numpy() for batch in batches]


def statistics(shape, rng):
    shape = (3, 1, 1) if len(shape) == 3 else shape
    mean, std = (rng.uniform(*span, shape).astype("f4") for span in ((0.2, 0.8), (0.2, 0.5)))
    spreads = {"min": -3, "q01": -2.5, "q10": -1, "mean": 0, "q90": 1.5, "q99": 2, "max": 4}
    return {"std": torch.tensor(std), **{name: torch.tensor(mean + x * std) for name, x in spreads.items()}}


def trained(kind="act", shapes=None, joints=3, **config):
    shapes, rng = shapes or {STATE: (joints,), SCENE: (4,)}, np.random.default_rng(0)
    types = {SCENE: FeatureType.ENV}
    config = make_policy_config(
        kind,
        input_features={
            key: PolicyFeature(FeatureType.VISUAL if len(x) == 3 else types.get(key, FeatureType.STATE), x)
            for key, x in shapes.items()
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (joints,))},
        **{"device": "cpu", "pretrained_backbone_weights": None, **SMALL[kind], **config},
    )
    torch.manual_seed(0)
    stats = {key: statistics(shape, rng) for key, shape in {**shapes, "action": (joints,)}.items()}
    return Trained(
        get_policy_class(kind)(config).eval(), *make_pre_post_processors(config, dataset_stats=stats)
    )


def episode(bundle, steps=9):
    """Observations with the keys and shapes that `bundle` takes."""
    rng, inputs = np.random.default_rng(1), policyport.load(bundle).manifest["signature"]["inputs"]

    def reading(x):
        if x["dtype"] == "uint8":
            return rng.integers(0, rng.integers(50, 256), x["shape"], np.uint8)
        return rng.normal(0.5, 0.4, x["shape"]).astype("f4")

    return [{x["path"][0]: reading(x) for x in inputs if x["role"] == "observation"} for _ in range(steps)]


def assert_acts_like(original, bundle, target="onnx"):
    observations, policy = episode(bundle), policyport.load(bundle, target)
    for obs, expected in zip(observations, original.play(observations), strict=True):
        assert_same_action(policy.act(obs), expected)


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))

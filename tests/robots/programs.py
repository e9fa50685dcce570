"""A made-up robot of three joints, its settings in each format, and what each deployment program would do.

The programs here are written from those programs' own sources, step by step, and use nothing of policyport's.
"""

import math
from collections import deque

import numpy as np
import onnx
import torch
import yaml
from scipy.spatial.transform import Rotation

POSE, NAMES, MAP = [0.1, -0.4, 0.7], ["hip", "knee", "wheel"], [2, 0, 1]
KP, KD = [10.0, 20.0, 30.0], [1.0, 2.0, 3.0]


def network(width, outputs=3):
    torch.manual_seed(width)
    layers = torch.nn.Sequential(torch.nn.Linear(width, 16), torch.nn.Tanh(), torch.nn.Linear(16, outputs))
    layers[2].weight.data *= 4
    return layers


def call(module, *parts):
    with torch.no_grad():
        return module(torch.tensor(np.concatenate(parts), dtype=torch.float32)).numpy().astype(float)


def readings(steps=30, **more):
    """Tilted and moving poses, with commands past their ranges."""
    rng = np.random.default_rng(0)
    sizes = {"angular_velocity": 3, "joint_position": 3, "joint_velocity": 3, "command": 3, **more}
    for _ in range(steps):
        row = {name: rng.normal(0, 2, size).astype("f4") for name, size in sizes.items()}
        yield {
            "orientation": Rotation.random(random_state=rng).as_quat(scalar_first=True).astype("f4"),
            **row,
        }


def gravity(row):
    return Rotation.from_quat(row["orientation"], scalar_first=True).inv().apply([0, 0, -1])


def write(path, settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(settings, sort_keys=False))
    return path


class Gym:
    width, inputs = 20, ()

    def __init__(self):
        self.settings = {
            "policy_path": "motion.pt",
            "simulation_dt": 0.002,
            "control_decimation": 15,
            "cmd_init": [1, 0, 0],
            "kps": KP,
            "kds": KD,
            "default_angles": POSE,
            "num_actions": 3,
            "num_obs": 20,
            "ang_vel_scale": 0.25,
            "dof_pos_scale": 2,
            "dof_vel_scale": 0.05,
            "action_scale": 0.5,
            "cmd_scale": [2, 2, 0.25],
            "max_cmd": [0.8, 0.5, 1.57],
        }

    def save(self, folder):
        return write(folder / "robot.yaml", self.settings)

    def play(self, net, rows):
        action = np.zeros(3)
        for counter, row in enumerate(rows, start=1):
            angle = 2 * math.pi * (counter * 0.03 % 0.8) / 0.8
            stick = np.clip(row["command"] / [0.8, 0.5, 1.57], -1, 1)
            base = (row["angular_velocity"] * 0.25, gravity(row), stick * [2, 2, 0.25] * [0.8, 0.5, 1.57])
            joints = ((row["joint_position"] - POSE) * 2, row["joint_velocity"] * 0.05, action)
            action = call(net, *base, *joints, [math.sin(angle), math.cos(angle)])
            yield action * 0.5 + POSE


class Lab:
    inputs = (("feet", 2),)

    def __init__(self, by_frame=False, scale_first=False, still_below=0):
        self.by_frame, self.scale_first, self.still_below = by_frame, scale_first, still_below
        self.answers = {} if by_frame else {"still_below": still_below}
        lengths = {"base_ang_vel": 3, "joint_vel_rel": 2} if not by_frame else {}
        self.terms = {
            name: {
                "params": params,
                "clip": clip,
                "scale": scale,
                "history_length": lengths.get(name, 2 if by_frame else 1),
            }
            for name, params, clip, scale in (
                ("base_ang_vel", {}, [-1.0, 1.5], [0.2, 0.3, 2.0]),
                ("projected_gravity", {}, None, None),
                ("velocity_commands", {"command_name": "base_velocity"}, None, [1.0, 2.0, 3.0]),
                ("joint_pos_rel", {"asset_cfg": {"name": "robot", "joint_ids": [2, 0]}}, None, [1.0, 2.0]),
                ("joint_vel_rel", {}, [-2.0, 2.0], [0.05, 0.1, 3.0]),
                ("feet", {}, None, [0.5, 0.5]),
                ("last_action", {}, None, [1.0, 1.0, 0.5]),
            )
        }
        if not by_frame:
            self.terms["gait_phase"] = {
                "params": {"period": 0.7},
                "clip": None,
                "scale": None,
                "history_length": 1,
            }
        self.width = 38 if by_frame else 30
        ranges = {
            "lin_vel_x": [-0.5, 1.0],
            "lin_vel_y": [-0.3, 0.3],
            "ang_vel_z": [-0.2, 0.2],
            "heading": None,
        }
        action = {
            "clip": [[-1, 1], [-0.6, 0], [0, 9]],
            "joint_names": [".*"],
            "scale": [0.2, 0.3, 0.4],
            "offset": POSE,
            "joint_ids": None,
        }
        self.settings = {
            "joint_ids_map": MAP,
            "step_dt": 0.02,
            "stiffness": KP,
            "damping": KD,
            "default_joint_pos": POSE,
            "commands": {"base_velocity": {"ranges": ranges}},
            "actions": {"JointPositionAction": action},
            "observations": {"scale_first": scale_first, "use_gym_history": by_frame, **self.terms},
        }

    def save(self, folder):
        return write(folder / "params/deploy.yaml", self.settings)

    def play(self, net, rows):
        action, buffers, phase = np.zeros(3), {}, 0.02 / 0.7  # reset() has advanced it once
        for row in rows:
            phase = (phase + 0.02 / 0.7) % 1
            values = {
                "base_ang_vel": row["angular_velocity"],
                "projected_gravity": gravity(row),
                "velocity_commands": np.clip(row["command"], [-0.5, -0.3, -0.2], [1, 0.3, 0.2]),
                "joint_pos_rel": (row["joint_position"][MAP] - POSE)[[2, 0]],
                "joint_vel_rel": row["joint_velocity"][MAP],
                "feet": row["feet"],
                "last_action": action,
                "gait_phase": np.array([math.sin(phase * 2 * math.pi), math.cos(phase * 2 * math.pi)]),
            }
            if np.linalg.norm(values["velocity_commands"]) < self.still_below:
                values["gait_phase"] = np.zeros(2)
            for name, term in self.terms.items():
                clip, scale, length = (
                    term["clip"] or (-np.inf, np.inf),
                    term["scale"] or 1,
                    term["history_length"],
                )
                x = (
                    np.clip(values[name] * scale, *clip)
                    if self.scale_first
                    else np.clip(values[name], *clip) * scale
                )
                buffers.setdefault(name, deque([x] * length, length)).append(x)
            frames = zip(*buffers.values(), strict=True) if self.by_frame else buffers.values()
            action, targets = call(net, *(x for frame in frames for x in frame)), np.zeros(3)
            targets[MAP] = np.clip(action * [0.2, 0.3, 0.4] + POSE, [-1, -0.6, 0], [1, 0, 9])
            yield targets


class Sar:
    width, inputs = 21 * 3, (("linear_velocity", 3),)

    def __init__(self, priority="time"):
        self.base = {
            "dt": 0.005,
            "decimation": 4,
            "num_of_dofs": 3,
            "joint_names": NAMES,
            "fixed_kp": KP,
            "joint_mapping": [0, 1, 2],
        }
        self.settings = {
            "observations": [
                "lin_vel",
                "commands",
                "ang_vel",
                "gravity_vec",
                "dof_pos",
                "dof_vel",
                "actions",
            ],
            "model_name": "policy.pt",
            "num_observations": 21,
            "clip_obs": 1.5,
            "rl_kp": KP,
            "rl_kd": KD,
            "observations_history": [0, 3, 1],
            "observations_history_priority": priority,
            "clip_actions_lower": [-0.5, -1, -9],
            "clip_actions_upper": [0.4, 1, 9],
            "wheel_indices": [0],
            "action_scale": [5, 0.25, 0.5],
            "torque_limits": [3, 4, 5],
            "default_dof_pos": POSE,
            "joint_mapping": MAP,
            "lin_vel_scale": 2,
            "ang_vel_scale": 0.25,
            "dof_pos_scale": 0.5,
            "dof_vel_scale": 0.7,
            "commands_scale": [2, 2, 0.25],
        }

    def save(self, folder):
        write(folder / "bot/base.yaml", {"bot": self.base})
        return write(folder / "bot/lab/walk/config.yaml", {"bot/lab/walk": self.settings})

    def play(self, net, rows):
        action, buffer = np.zeros(3), [np.zeros(21)] * 4
        for row in rows:
            position = row["joint_position"][MAP] - POSE
            position[0] = 0
            base = (
                row["linear_velocity"] * 2,
                row["command"] * [2, 2, 0.25],
                row["angular_velocity"] * 0.25,
                gravity(row),
            )
            frame = np.concatenate([*base, position * 0.5, row["joint_velocity"][MAP] * 0.7, action])
            buffer = [frame.clip(-1.5, 1.5), *buffer[:-1]]
            chosen = np.array([buffer[age] for age in (0, 3, 1)]).reshape(3, 7, 3)
            by_term = self.settings["observations_history_priority"] == "term"
            action = call(net, (chosen.transpose(1, 0, 2) if by_term else chosen).ravel()).clip(
                [-0.5, -1, -9], [0.4, 1, 9]
            )
            targets = np.zeros(3)
            targets[MAP] = action * [5, 0.25, 0.5] + [0, *POSE[1:]]
            yield targets


class Descriptors:
    """The hip is held, the knee takes a position, and the wheel a velocity."""

    width, outputs, inputs = 6 + 3 + 2 + 3 + 4 + 2, 2, (("height_scan", 4),)

    def __init__(self):
        def term(name, size, overloads=(), package="isaaclab.envs.mdp.observations", **more):
            usual = {"clip": None, "flatten_history_dim": True, "history_length": 0, "scale": None}
            about = {"dtype": "torch.float32", "extras": {"modifiers": None}, "mdp_type": "Observation"}
            return {
                **about,
                "full_path": f"{package}.{name}",
                "name": name,
                "overloads": usual | dict(overloads),
                "shape": [size],
                **more,
            }

        def action(kind, joint, **more):
            path = f"isaaclab.envs.mdp.actions.joint_actions.Joint{kind}Action"
            return {
                "action_type": "JointAction",
                "full_path": path,
                "joint_names": [joint],
                "name": "an_action",
                "shape": [1],
                "clip": None,
                **more,
            }

        robot = {
            "joint_names": NAMES,
            "default_joint_pos": POSE,
            "default_joint_stiffness": KP,
            "default_joint_damping": KD,
            "default_joint_pos_limits": [[-1, 1], [-2, 2], [-math.inf, math.inf]],
            "default_joint_armature": KD,
        }
        self.settings = {
            "actions": [
                action("Velocity", "wheel", scale=5.0, offset=0.0),
                action("Position", "knee", scale=[0.5], offset=[-0.4], clip=[[-0.6, 0]]),
            ],
            "articulations": {"robot": robot},
            "observations": {
                "policy": [
                    term("base_ang_vel", 3, {"history_length": 2, "scale": 0.2, "clip": [-1, 1]}),
                    term("generated_commands", 3),
                    term("joint_pos_rel", 2, joint_names=["knee", "hip"], joint_pos_offsets=[-0.4, 0.1]),
                    term("joint_vel", 3, joint_names=NAMES),
                    term("height_scan", 4, package="my_robot.mdp"),
                    term("last_action", 2),
                ]
            },
            "scene": {"decimation": 4, "dt": 0.02, "physics_dt": 0.005},
        }

    def save(self, folder):
        return write(folder / "IO_descriptors.yaml", self.settings)

    def play(self, net, rows):
        action, before = np.zeros(2), None
        for row in rows:
            turning = row["angular_velocity"].clip(-1, 1) * 0.2
            joints = (row["joint_position"][[1, 0]] - [-0.4, 0.1], row["joint_velocity"])
            history, before = (turning if before is None else before, turning), turning
            action = call(net, *history, row["command"], *joints, row["height_scan"], action)
            yield np.array([0.1, np.clip(action[1] * 0.5 - 0.4, -0.6, 0), action[0] * 5])


class Mjlab:
    width, inputs = 3 * 7 + 5, (("height_scan", 5),)
    answers = (("period", 0.02),)

    def __init__(self):
        self.settings = {
            "run_path": "a/b",
            "joint_names": ",".join(NAMES),
            "command_names": "twist",
            "action_scale": "0.500,0.250,1.000",
            "joint_stiffness": "10.000,20.000,30.000",
            "joint_damping": "1.000,2.000,3.000",
            "default_joint_pos": "0.100,-0.400,0.700",
            "observation_names": (
                "base_ang_vel,projected_gravity,joint_pos,joint_vel,actions,command,height_scan"
            ),
            "observation_terms_scale": "1.000,1.000,1.000;2.000;3.000,0.050,1.000,1.000,0.200",
            "observation_terms_flatten_history_dim": ",".join(["1.000"] * 7),
            "observation_terms_history_length": "0.000,0.000,0.000,2.000,0.000,0.000,0.000",
            "observation_terms_clip": ",".join(["-1.000;1.000", *["-inf;inf"] * 6]),
        }

    def save(self, folder):
        graph = "g (float x) => (float y) {y = Neg(x)}"
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {graph}')
        onnx.helper.set_model_props(model, self.settings)
        onnx.save(model, folder / "policy.onnx")
        return folder / "policy.onnx"

    def play(self, net, rows):
        action, before = np.zeros(3), None
        for row in rows:
            speed = row["joint_velocity"] * 0.05
            history, before = (speed if before is None else before, speed), speed
            base = (
                row["angular_velocity"].clip(-1, 1),
                gravity(row),
                (row["joint_position"] - POSE) * [1, 2, 3],
            )
            action = call(net, *base, *history, action, row["command"], row["height_scan"] * 0.2)
            yield action * [0.5, 0.25, 1] + POSE


class Env:
    """Isaac Lab's env.yaml. The hip is held, the knee takes a position, and the wheel a velocity."""

    width, outputs = 2 * (3 + 3 + 3 + 2 + 3 + 2 + 6), 2
    inputs, answers = (("scan", 6),), (("joint_names", "['hip', 'knee', 'wheel']"),)

    def __init__(self):
        def term(function, params=None, **more):
            usual = {"modifiers": None, "noise": None, "clip": None, "scale": None, "history_length": 0}
            return {
                "func": f"isaaclab.envs.mdp.observations:{function}",
                "params": params or {},
                **usual,
                **more,
            }

        def action(kind, joints, **more):
            path = f"isaaclab.envs.mdp.actions.joint_actions:Joint{kind}Action"
            usual = {
                "asset_name": "robot",
                "debug_vis": False,
                "clip": None,
                "offset": 0.0,
                "preserve_order": False,
            }
            return {"class_type": path, **usual, "joint_names": joints, "use_default_offset": True, **more}

        def asset(joints=None, preserve_order=False):
            every = {"joint_ids": slice(None), "body_names": None, "body_ids": slice(None)}
            return {
                "asset_cfg": {
                    "name": "robot",
                    "joint_names": joints,
                    **every,
                    "preserve_order": preserve_order,
                }
            }

        grid = {
            "func": "isaaclab.sensors.ray_caster.patterns.patterns:grid_pattern",
            "size": [0.2, 0.1],
            "resolution": 0.1,
        }
        robot = {
            "init_state": {"joint_pos": {"h.p": 0.1, ".*nee": -0.4}, "joint_vel": {"wheel": 0.5}},
            "actuators": {
                "leg": {
                    "joint_names_expr": ["hip|knee"],
                    "stiffness": {"hip": 10.0, "k.*": 20},
                    "damping": 1.0,
                    "effort_limit": 9,
                },
                "wheel": {
                    "joint_names_expr": ["wheel"],
                    "stiffness": 0.0,
                    "damping": 3.0,
                    "effort_limit_sim": 4,
                },
            },
        }
        ranges = {
            "lin_vel_x": (0.3, 1.0),
            "lin_vel_y": (-0.5, 0.5),
            "ang_vel_z": (-1.0, 1.0),
            "heading": None,
        }
        self.settings = {
            "sim": {"dt": 0.005},
            "decimation": 4,
            "scene": {"num_envs": 4096, "robot": robot, "scanner": {"pattern_cfg": grid}},
            "observations": {
                "policy": {
                    "concatenate_terms": True,
                    "history_length": 2,
                    "base_lin_vel": None,
                    "turning": term("base_ang_vel", asset(), scale=0.2, clip=(-1.0, 1.0), history_length=5),
                    "down": term("projected_gravity"),
                    "speeds": term(
                        "generated_commands", {"command_name": "base_velocity"}, scale=(2.0, 2.0, 0.25)
                    ),
                    "pose": term("joint_pos_rel", asset(["knee", "hip"], preserve_order=True)),
                    "motion": term("joint_vel_rel", asset(["wheel", "knee", "hip"])),
                    "actions": term("last_action"),
                    "scan": term("height_scan", {"sensor_cfg": {"name": "scanner"}}, clip=(-1.0, 1.0)),
                },
                "critic": {"base_lin_vel": term("base_lin_vel")},
            },
            "actions": {
                "drive": action("Velocity", ["wh.*"], scale=5.0),
                "gripper": None,
                "bend": action("Position", ["knee"], scale={"k.*": 0.5}, clip={".*": (-0.6, 0.0)}),
            },
            "commands": {"base_velocity": {"rel_standing_envs": 0.02, "ranges": ranges}},
        }

    def save(self, folder):
        (folder / "params").mkdir(exist_ok=True)
        (folder / "params/env.yaml").write_text(yaml.dump(self.settings, sort_keys=False))
        return folder / "params/env.yaml"

    def play(self, net, rows):
        action, before = np.zeros(2), None
        for row in rows:
            now = (
                row["angular_velocity"].clip(-1, 1) * 0.2,
                gravity(row),
                row["command"].clip([0, -0.5, -1], [1, 0.5, 1]) * [2, 2, 0.25],
                row["joint_position"][[1, 0]] - [-0.4, 0.1],
                row["joint_velocity"] - [0, 0, 0.5],
                action,
                row["scan"].clip(-1, 1),
            )
            history, before = zip(before or now, now, strict=True), now
            action = call(net, *(step for term in history for step in term))
            yield np.array([0.1, np.clip(action[1] * 0.5 - 0.4, -0.6, 0), action[0] * 5 + 0.5])


class Playground:
    """A phase for each leg, which stands at π under a short command."""

    width, inputs = 3 + 4, ()

    def save(self, folder):
        phase = {"name": "phase", "cycle": 1 / 1.5, "first_step": 0, "legs": [0, 0.5], "cos_first": True}
        terms = [{"name": "command"}, phase | {"still_below": 2.5, "still_at": 0.5}]
        own = {"period": 0.02, "default_position": POSE, "observation": terms, "action": {"scale": 0.5}}
        return write(folder / "robot.yaml", own)

    def play(self, net, rows):
        phase = np.array([0, np.pi])
        for row in rows:
            seen = phase if np.linalg.norm(row["command"]) >= 2.5 else np.full(2, np.pi)
            yield call(net, row["command"], np.cos(seen), np.sin(seen)) * 0.5 + POSE
            phase += 2 * np.pi * 1.5 * 0.02


PROGRAMS = {
    "unitree_rl_gym": Gym,
    "unitree_rl_lab": Lab,
    "unitree_rl_lab, by frame and scaled first": lambda: Lab(by_frame=True, scale_first=True),
    "unitree_rl_mjlab": lambda: Lab(still_below=0.7),
    "Isaac Lab's env.yaml": Env,
    "rl_sar, by time": Sar,
    "rl_sar, by term": lambda: Sar("term"),
    "Isaac Lab": Descriptors,
    "mjlab": Mjlab,
}

"""How many planted mistakes `diagnose` names, and how many clean logs it finds fault with.

    POLICYPORT_CORPUS=... PYTHONPATH=. python benchmarks/diagnosis.py FOLDER [POLICY...]

Each mistake acts in closed loop for 300 steps. A mistake counts as found if a finding has its tensor and its
cause. Two forms of each log are CSV with 4 decimals. FOLDER keeps the bundles for the next run.
"""

import json
import os
import sys
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import yaml

import policyport
from policyport.contract.walks import Disturbances
from tests.field.planting import DEGREES, Deployment, causes, late, save_csv, save_npz, times

CORPUS = Path(os.environ["POLICYPORT_CORPUS"])
ROBOTS = ["rl-sar-go2", "unitree-gym-g1", "unitree-lab-g1"]
ENVIRONMENTS = {
    "sb3-ppo-halfcheetah-v3": "HalfCheetah-v4",
    "sb3-trpo-hopper-v3": "Hopper-v4",
    "sb3-sac-pendulum-v1": "Pendulum-v1",
    "sb3-ppo-acrobot-v1": "Acrobot-v1",
    "sb3-dqn-cartpole-v1": "CartPole-v1",
}
FEWEST_STEPS = 30  # of an episode that is diagnosed by itself
Q, QD, GYRO, QUAT = "obs_joint_position", "obs_joint_velocity", "obs_angular_velocity", "obs_orientation"


def exported(out, source, **options):
    if not out.exists():
        policyport.export(source, out, **options)
    return out


def picked(order):
    return lambda x: x[order]


def robot_cases(name, folder, rng):
    home = CORPUS / f"controllers/controller-{name}"
    case, scene = json.loads((home / "case.json").read_text()), home / "scene.xml"
    source = home / case["checkpoint"]
    bundle = exported(folder / name, source, controller=home / case["options"]["controller"], env=scene)
    settings = policyport.inspect(bundle)["controller"]
    pose, walk = np.array(settings["default_position"]), partial(Deployment, bundle, scene)
    joint, order, sides = int(rng.integers(12)), rng.permutation(len(pose)), np.arange(len(pose))
    sides[:12] = np.roll(sides[:12], 6)
    planted = {
        (Q, "degrees"): {Q: times(DEGREES)},
        (GYRO, "degrees"): {GYRO: times(DEGREES)},
        (QD, "scale"): {QD: times(rng.uniform(1.5, 5))},
        (GYRO, "scale"): {GYRO: times(0.25)},
        ("obs_command", "scale"): {"obs_command": times(2)},
        (GYRO, "sign"): {GYRO: times(-1, 1)},
        (QD, "sign"): {QD: times(-1, joint, joint - 1 if joint else 5)},
        (Q, "offset"): {Q: lambda x: x + 0.13 * (np.arange(len(x)) == joint)},
        (QUAT, "quaternion order"): {QUAT: picked([1, 2, 3, 0])},
        (Q, "joint order"): {Q: picked(sides), QD: picked(sides)},
        (QD, "joint order"): {QD: picked(order)},
        (GYRO, "delay"): {GYRO: late(2)},
        ("action", "delay"): {"action": late(1)},
        ("action", "scale"): {"action": lambda x: pose + 0.7 * (x - pose)},
        ("action", "offset"): {"action": lambda x: x - pose},
        ("action", "joint order"): {"action": picked(order)},
    }
    cases = {key: walk(filters) for key, filters in planted.items()}
    has_history = any("history" in term for term in settings["observation"])
    cases["state", "history never reset" if has_history else "state never reset"] = walk(resets=False)
    if has_history:
        for term in settings["observation"]:
            term["history"] = term["history"][::-1]
        (folder / "reversed.yaml").write_text(yaml.safe_dump(settings))
        backwards = exported(folder / f"{name}-reversed", source, controller=folder / "reversed.yaml")
        cases["state", "history reversed"] = Deployment(backwards, scene)
    readings = {
        (Q, "degrees"): {Q: times(DEGREES)},
        (GYRO, "degrees"): {GYRO: times(DEGREES)},
        (QD, "scale"): {QD: times(0.05)},
        (QUAT, "quaternion order"): {QUAT: picked([1, 2, 3, 0])},
        (GYRO, "sign"): {GYRO: times(-1)},
        (QD, "joint order"): {QD: picked(order)},
        (QD, "late"): {QD: late(3)},
    }
    commands = [(0.5, 0, 0), (0, 0, 0), (1, 0, 0), (-0.5, 0, 0), (0, 0.3, 0), (0, 0, 1), (0.6, -0.2, -0.5)]
    clean = [walk(scene={"command": command}) for command in commands]
    clean.append(walk(scene={"disturbances": Disturbances(latency=0.01, noise=1, push=0.3)}))
    return bundle, cases, readings, clean, Q


def gymnasium_cases(name, folder, rng):
    env, source = ENVIRONMENTS[name], CORPUS / name / "model.zip"
    answers = json.loads((CORPUS / name / "case.json").read_text()).get("answers", {})
    bundle = exported(folder / name, source, env=env, settings=answers)
    manifest, play = policyport.inspect(bundle), partial(Deployment, bundle, env)
    (size,), action = manifest["signature"]["inputs"][0]["shape"], manifest["signature"]["outputs"][0]
    last, swapped = size - 1, np.arange(size)
    swapped[[1, last]] = last, 1
    planted = {
        ("obs", "degrees"): {"obs": times(DEGREES, last - 1, last) if size > 4 else times(DEGREES, 2)},
        ("obs", "scale"): {"obs": times(rng.uniform(2, 5), last) if action["shape"] else times(4)},
        ("obs", "sign"): {"obs": times(-1, last)},
        ("obs", "offset"): {"obs": lambda x: x + 0.2 * (np.arange(size) == 1)},
        ("obs", "order"): {"obs": picked(swapped)},
        ("action", "delay"): {"action": late(1)},
    }
    if action["shape"]:
        planted |= {
            ("action", "scale"): {"action": times(0.6)},
            ("action", "offset"): {"action": lambda x: x - 0.1},
        }
    if action["shape"] and action["shape"][0] > 2:
        planted["action", "order"] = {"action": picked(np.roll(range(action["shape"][0]), 2))}
    cases = {key: play(filters) for key, filters in planted.items()}
    if any(stage["name"] == "normalize" for stage in manifest["built_in"]):
        cases["obs", "missing normaliser"] = Deployment(
            exported(folder / f"{name}-bare", source, normalizer=False), env
        )
    readings = {("obs", "degrees"): {"obs": times(DEGREES)}, ("obs", "scale"): {"obs": times(1000, last)}}
    return bundle, cases, readings, [play()] * 8, "obs"


def misread(log, filters):
    """Put a clean log's readings through the filters, and leave its actions out."""
    changed = {name: x for name, x in log.items() if name != "action"}
    for name, through in filters.items():
        episodes = np.split(log[name], np.flatnonzero(log["episode_start"])[1:])
        starts = (through() if hasattr(through, "has_memory") else through for _ in episodes)
        changed[name] = np.float32([f(row) for f, rows in zip(starts, episodes, strict=True) for row in rows])
    return changed


def dropouts(log, name):
    stuck, lost, stale = (log[name].copy() for _ in range(3))
    stuck[100:, 1], lost[120:123, 0], stale[:] = stuck[100, 1], np.nan, stale[np.arange(len(stale)) // 3 * 3]
    bare = misread(log, {})
    return {
        (name, cause): bare | {name: x} for cause, x in (("stuck", stuck), ("NaN", lost), ("late", stale))
    }


def one_episode(log, path):
    """Keep the first episode without its first steps, and say nothing of where episodes start."""
    end = [*np.flatnonzero(log["episode_start"])[1:], None][0]
    return save_csv({name: x[:end] for name, x in log.items() if name != "episode_start"}, path, skip=3)


FORMS = {"Exact": save_npz, "From mid-episode": partial(save_csv, skip=9), "Part of one episode": one_episode}


def main(folder, chosen):
    warnings.simplefilter("ignore")
    folder.mkdir(exist_ok=True)
    tried, hit, slowest = Counter(), Counter(), 0.0

    def judge(kind, log, wanted):
        nonlocal slowest
        for form, save in FORMS.items():
            is_short = log["episode_start"][1:FEWEST_STEPS].any()
            if save is one_episode and (is_short or (wanted and "reset" in wanted[1])):
                continue
            start = time.perf_counter()
            found = causes(diagnosis := policyport.diagnose(bundle, save(log, folder / "log")))
            slowest = max(slowest, time.perf_counter() - start)
            is_hit = (
                any(x.startswith(wanted[0]) and y == wanted[1] for x, y in found) if wanted else bool(found)
            )
            tried[kind, form] += 1
            hit[kind, form] += is_hit
            if is_hit != bool(wanted):
                print(f"{name}, {form}, {diagnosis.steps} steps: planted {wanted}, found {found}", flush=True)

    for name in chosen or [*ROBOTS, *ENVIRONMENTS]:
        make, group = (robot_cases, "Robots") if name in ROBOTS else (gymnasium_cases, "Gymnasium")
        bundle, cases, readings, clean, sensor = make(name, folder, np.random.default_rng(len(name)))
        for wanted, deployment in cases.items():
            judge(f"{group}: mistakes around the policy, found", deployment.log(), wanted)
        sound = clean[0].log()
        for wanted, log in (
            {key: misread(sound, x) for key, x in readings.items()} | dropouts(sound, sensor)
        ).items():
            judge(f"{group}: bad readings with no actions, found", log, wanted)
        for number, deployment in enumerate(clean):
            judge(f"{group}: clean logs with any finding", deployment.log(600, 500, 1000 * number), None)
    print(f"\n| | {' | '.join(FORMS)} |\n|---|{'---:|' * len(FORMS)}")
    for kind in dict.fromkeys(kind for kind, _ in tried):
        print(f"| {kind} | {' | '.join(f'{hit[kind, x]} of {tried[kind, x]}' for x in FORMS)} |")
    print(f"\nThe slowest diagnosis took {slowest:.1f} s.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

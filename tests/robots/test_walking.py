"""Controllers in MuJoCo scenes, videos, and the example of a control loop."""

import json
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest
import torch

import policyport
from tests.robots.programs import Sar, network, write
from tests.support import HAS_COMPILER, manifest_of

# A cart on four wheels, which the scene lists in another order than the controller.
CART = """<mujoco><worldbody><light pos="0 0 3"/><geom type="plane" size="0 0 1"/>
  <body pos="0 0 0.05" euler="0 0 60"><freejoint/>
    <geom type="box" size="0.3 0.1 0.02" pos="0 0 0.05"/>{}</body>
</worldbody><actuator><position joint="d" kp="50"/></actuator></mujoco>"""
WHEEL = '<body pos="{} {} -0.02"><joint name="{}" axis="0 1 0"/><geom type="sphere" size="0.1"/></body>'
CORNERS = {"d": (-0.3, -0.25), "c": (-0.3, 0.25), "b": (0.3, -0.25), "a": (0.3, 0.25)}
needs_compiler = pytest.mark.skipif(not HAS_COMPILER, reason="needs a C compiler")


@pytest.fixture
def cart(tmp_path):
    """Gives the scene, and exports a controller that rolls each wheel at `gain` times the command."""
    scene = tmp_path / "scene.xml"
    scene.write_text(CART.format("".join(WHEEL.format(*place, name) for name, place in CORNERS.items())))

    def export(gain=(1, 1, 1, 1), env=None, expect_fall=False, **changed):
        net = torch.nn.Linear(3, 4, bias=False)
        net.weight.data = torch.tensor([[10.0 * x, 0, 0] for x in gain])
        own = {
            "period": 0.02,
            "joint_names": list("abcd"),
            "default_position": [0] * 4,
            "wheels": list("abcd"),
            "stiffness": 0,
            "damping": 5,
        }
        file = write(
            tmp_path / "cart.yaml",
            own | {"observation": [{"name": "command"}], "action": {"scale": 1}} | changed,
        )
        return policyport.export(
            net, tmp_path / "out", controller=file, env=env, episodes=1, expect_fall=expect_fall
        )

    return scene, export


def test_a_cart_follows_its_command(cart, tmp_path):
    scene, export = cart
    report = export(env=scene)
    assert (report.walks["onnx"]["falls"], report.warnings) == (0, [])
    assert report.walks["onnx"]["forward"] == [pytest.approx(5, abs=0.15)]
    assert (
        "<polyline"
        in (tmp_path / "out/report.html")
        .read_text()
        .partition("The walk in scene.xml")[2]
        .partition("</svg>")[0]
    )
    walk = policyport.run(tmp_path / "out", scene, command=(-1, 0, 0), seconds=3, episodes=2).walk
    assert walk["forward"] == pytest.approx([-3, -3], abs=0.25)
    assert max(map(abs, walk["sideways"])) < 0.05
    assert max(walk["tracking_error"]) < 0.1
    assert policyport.verify(tmp_path / "out", env=scene, episodes=1).walks["onnx"]["falls"] == 0


def test_joints_are_matched_by_name_and_else_in_order(cart, tmp_path):
    scene, export = cart
    drifts = []
    for names in (list("abcd"), None):
        export(gain=(1, 0.2, 1, 0.2), joint_names=names, wheels=[0, 1, 2, 3])
        drifts += policyport.run(tmp_path / "out", scene, seconds=5, episodes=1).walk["sideways"]
    assert drifts[0] < -0.05 < 0.05 < drifts[1]


def test_standing_still_is_warned_of_and_a_fall_fails_unless_it_is_expected(cart):
    scene, export = cart
    assert "stands still" in export(gain=(0, 0, 0, 0), env=scene).warnings[0]
    scene.write_text(scene.read_text().replace('<geom type="plane" size="0 0 1"/>', ""))
    with pytest.raises(policyport.VerificationError, match=r"fell in 1 of 1.*--expect-fall"):
        export(env=scene)
    report = export(env=scene, expect_fall=True)
    assert "fell in 1 of 1" in report.warnings[0]
    assert report.walks["onnx"]["falls"] == 1


def test_a_scene_that_does_not_fit(cart, tmp_path):
    scene, export = cart
    for changed, named in (
        ({"joint_names": list("abce"), "wheels": []}, "has no joint e"),
        ({"stiffness": None}, "no stiffness"),
        ({"observation": [{"name": "lidar", "size": 3}]}, "cannot supply .* lidar"),
    ):
        with pytest.raises(policyport.InputError, match=named):
            export(env=scene, **changed)
    with pytest.raises(policyport.InputError, match="needs a robot's controller"):
        policyport.export(network(3), tmp_path / "out", obs_shape=3, env=scene)
    export(joint_names=None, wheels=[])
    with pytest.raises(policyport.InputError, match="three speeds"):
        policyport.run(tmp_path / "out", scene, command="1,2")
    for spoiled, named in (
        (CART.format(WHEEL.format(0, 0, "d")), "has 1 joints"),
        ("<mujoco>", "cannot load"),
    ):
        scene.write_text(spoiled)
        with pytest.raises(policyport.InputError, match=named):
            policyport.run(tmp_path / "out", scene)


def frames_of(path):
    with av.open(str(path)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["mp4", "gif"])
def test_a_video_of_a_scene(suffix, cart, cli, tmp_path):
    scene, export = cart
    export()
    video = tmp_path / f"walk.{suffix}"
    result = cli(
        "run",
        tmp_path / "out",
        "--env",
        scene,
        "--command",
        "1,0,0",
        "--seconds",
        1,
        "--episodes",
        2,
        "--video",
        video,
        "--json",
    )
    assert result.returncode == 0, result.stdout
    assert (json.loads(result.stdout)["falls"], len(json.loads(result.stdout)["forward"])) == (0, 2)
    frames = frames_of(video)
    assert len(frames) == 25
    assert frames[0].std() > 10


@pytest.mark.slow
@pytest.mark.parametrize(("env", "sizes"), [("Pendulum-v1", (3, 1)), ("InvertedPendulum-v5", (4, 1))])
def test_a_video_of_a_gymnasium_environment(env, sizes, cli, tmp_path):
    policyport.export(network(*sizes), tmp_path / "out", obs_shape=sizes[0])
    video = tmp_path / "a.mp4"
    result = cli("run", tmp_path / "out", "--env", env, "--episodes", 1, "--max-steps", 20, "--video", video)
    assert result.returncode == 0, result.stderr
    frames = frames_of(video)
    assert np.abs(frames[0].astype(int) - frames[-1]).max() > 50


def test_an_environment_that_does_not_render_leaves_an_earlier_video(tmp_path):
    import gymnasium

    policyport.export(network(3, 1), tmp_path / "out", obs_shape=3)
    (tmp_path / "a.mp4").write_text("earlier")
    with pytest.raises(policyport.InputError, match="render_mode='rgb_array'"):
        policyport.run(tmp_path / "out", gymnasium.make("Pendulum-v1"), video=tmp_path / "a.mp4")
    assert (tmp_path / "a.mp4").read_text() == "earlier"


@needs_compiler
def test_the_example_of_a_control_loop(tmp_path):
    program, example = Sar(), Path(__file__).parents[2] / "examples/control_loop"
    program.base["joint_names"] = names = ["hip", 'k"née */ \\', "wheel??/"]
    policyport.export(network(63), tmp_path / "out", controller=program.save(tmp_path), to=["c"])
    (tmp_path / "names.c").write_text(
        '#include <stdio.h>\n#include "policy.h"\n'
        "int main(void) { for (int i = 0; i < POLICY_JOINTS; i++) puts(policy_joint_names[i]); }\n"
    )

    def output_of(*files):
        flags = [
            "-std=c99",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-I",
            tmp_path / "out/c",
            "-o",
            tmp_path / "a",
            "-lm",
        ]
        subprocess.run(["cc", *files, *flags], check=True)
        return subprocess.run(
            [tmp_path / "a"], capture_output=True, text=True, check=True
        ).stdout.splitlines()

    assert output_of(tmp_path / "names.c") == names
    printed = np.loadtxt(output_of(example / "main.c", example / "test_stand.c", tmp_path / "out/c/policy.c"))
    policy, robot = policyport.load(tmp_path / "out"), manifest_of(tmp_path / "out")["controller"]
    position, velocity, is_wheel = np.array(robot["default_position"]), np.zeros(3), np.array([0, 0, 1], bool)
    level = {
        "orientation": [1, 0, 0, 0],
        "command": [0.5, 0, 0],
        "angular_velocity": [0] * 3,
        "linear_velocity": [0] * 3,
    }
    for row in printed[:20]:
        np.testing.assert_allclose(row, position, atol=1e-3)
        target = policy.act(level | {"joint_position": position, "joint_velocity": velocity})
        for _ in range(100):
            pull = robot["stiffness"] * (np.where(is_wheel, robot["default_position"], target) - position)
            velocity = velocity + (pull + robot["damping"] * (is_wheel * target - velocity)) / 0.05 * 0.0002
            position = position + velocity * 0.0002


@needs_compiler
@pytest.mark.parametrize("name", ["rl-sar-go2", "unitree-gym-g1", "unitree-lab-g1"])
def test_real_robots_walk_from_c(name, corpus, tmp_path):
    folder = corpus / "controllers" / f"controller-{name}"
    case = json.loads((folder / "case.json").read_text())
    policyport.export(
        folder / case["checkpoint"], tmp_path, to=["c"], controller=folder / case["options"]["controller"]
    )
    assert manifest_of(tmp_path)["controller"]["stiffness"] == case["stiffness"]
    walk = policyport.run(tmp_path, folder / case["env"], target="c", episodes=2).walk
    assert walk["falls"] == 0
    assert walk["forward"] == pytest.approx([case["metres"]] * 2, abs=0.6)

"""The tutorials end in what they promise. LeRobot's is followed in its own environment's tests."""

import json
import re
import socket

import numpy as np
import pytest

import policyport
from tests.packaging.test_embedded import needs
from tests.tutorials import follow

pytestmark = pytest.mark.slow


def test_from_tianshou_to_a_server(tmp_path):
    needs("curl")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    printed = follow("tianshou-to-server.md", tmp_path, {"8000": port})
    (torque,) = json.loads(re.search(r'\{"predictions".*?\}', printed)[0])["predictions"]
    np.testing.assert_allclose(torque, policyport.load(tmp_path / "out/pendulum").act([1, 0, 0.5]), atol=1e-6)


def test_from_tf_agents_to_android(tmp_path, side_python):
    needs("cc", "cmake", "javac")
    changes = {"out/training/bin/python": side_python("tensorflow-2.15"), "10000": 20}
    assert "The self-test passed" in follow("tf-agents-to-android.md", tmp_path, changes)


def test_from_a_legged_robot_to_c(tmp_path):
    needs("cc")
    printed = follow("legged-robot-to-c.md", tmp_path)
    assert 4.5 < float(re.search(r"^ +c +0 +10\.00 +(\S+)", printed, re.MULTILINE)[1]) < 5.5
    angles = np.loadtxt(printed.splitlines()[-100:])
    assert angles.shape == (100, 8) and np.ptp(angles, axis=0).min() > 0.1

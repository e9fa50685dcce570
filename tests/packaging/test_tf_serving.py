"""The layout and warm-up requests, read with TensorFlow Serving's schemas. The server itself is not run."""

import numpy as np
import pytest

from policyport import package
from tests.policies.bundles import AWKWARD
from tests.support import snapshot

pytestmark = pytest.mark.xdist_group("deploy")


def test_warm_up_requests_run_and_are_made_up(bundles, tmp_path, tf_serving_schemas):
    for name in ("lstm", AWKWARD):
        package(bundles(name), "tf-serving", tmp_path)
    recurrent, nested = tf_serving_schemas("warm-up", tmp_path / "lstm" / "1", tmp_path / AWKWARD / "1")
    assert {request["model"] for request in nested} == {AWKWARD}
    actions = np.concatenate([request["action_hip"] for request in nested])
    assert len(np.unique(actions, axis=0)) == 44 and np.isfinite(recurrent[0]["action"]).all()
    assert not (actions[:, None] == np.load(bundles(AWKWARD) / "trace.npz")["action_hip"]).all(-1).any()


def test_each_run_adds_a_version(bundles, tmp_path):
    (tmp_path / "lstm" / "007").mkdir(parents=True)
    first, second = (package(bundles("lstm"), "tf-serving", tmp_path).folder for _ in range(2))
    assert (first, second) == (tmp_path / "lstm" / "8", tmp_path / "lstm" / "9")
    assert snapshot(bundles("lstm") / "saved_model").items() < snapshot(first).items()

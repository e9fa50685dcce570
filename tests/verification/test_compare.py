import numpy as np
import pytest

from policyport.contract import spaces
from policyport.contract.manifest import Manifest, Provenance
from policyport.contract.signature import Role, Signature, specs_of
from policyport.contract.trace import Trace
from policyport.verification.compare import differences


def compare(space, expected, actual, scores=None):
    observation = spaces.box((1,))
    signature = Signature(
        tuple(specs_of(observation, "obs", Role.OBSERVATION)), tuple(specs_of(space, "action", Role.ACTION))
    )
    scores = {} if scores is None else {"action": np.array(scores, "f4")}
    trace = Trace({}, np.ones(len(expected), bool), {"action": np.array(expected, space.dtype)}, scores)
    manifest = Manifest(Provenance("", ""), signature, observation, space)
    return differences(manifest, trace, {"action": np.array(actual, space.dtype)}, 1e-4)


@pytest.mark.parametrize(
    ("bound", "size", "allowed"),
    [
        (1, 0.5, 1e-4),
        (0.1, 0.05, 1e-5),
        (100, 1, 1e-4),
        (100, 50, 5e-3),
        (np.inf, 20, 2e-3),
        (3e38, 0.1, 1e-5),
    ],
)
def test_tolerance_is_a_share_of_the_scale(bound, size, allowed):
    found = compare(
        spaces.box((1,), low=-bound, high=bound),
        [[size]] * 2,
        [[size + 0.9 * allowed], [size + 1.1 * allowed]],
    )
    assert found.differs.tolist() == [False, True]


@pytest.mark.parametrize(
    ("expected", "actual"), [(np.nan, np.nan), (np.inf, np.inf), (0, np.nan), (np.nan, 0)]
)
def test_what_is_not_finite_never_agrees(expected, actual):
    assert compare(spaces.box((1,)), [[expected]], [[actual]]).differs.all()


def test_a_near_tie_is_counted_and_a_clear_choice_must_be_equal():
    scores = [[10, 10.00005, 0], [10, 10.01, 0], [10, 10.00005, 0], [1, 2, -3e38]]
    found = compare(spaces.Discrete(3, start=5), [6, 6, 6, 6], [5, 5, 7, 5], scores)
    assert found.near_ties.tolist() == [True, False, False, False]
    assert found.differs.tolist() == [False, True, True, True]


def test_many_near_ties_are_a_fault_unless_only_the_last_bits_differ():
    assert compare(spaces.Discrete(2), [1] * 100, [0] * 100, [[10, 10.00005]] * 100).differs.all()
    assert not compare(spaces.Discrete(2), [1] * 100, [0] * 100, [[10, 10.000001]] * 100).differs.any()


def test_without_scores_nothing_is_a_tie():
    assert compare(spaces.Discrete(2), [1], [0]).differs.all()

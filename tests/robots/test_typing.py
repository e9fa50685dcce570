"""A settings file as people type it gives the clean result, or a message with the line and the cause."""

import pytest

import policyport

CLEAN = """\
period: 0.02
default_position: [0.1, -0.4, 0]
motors: [7, 8, 9]
stiffness: [20, 20, 5]
observation:
  - {name: angular_velocity, scale: 0.25}
action:
  scale: 0.5
  target_limits: [[-1, 1], [-2, 2], [-3, 3]]
"""
LIMITS = "[[-1, 1], [-2, 2], [-3, 3]]"


def read(text, folder, encoding="utf-8"):
    (folder / "robot.yaml").write_bytes(text.encode(encoding))
    return policyport.inspect(folder / "robot.yaml")["controller"]


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("[7, 8, 9]", "[007, 008, 009]"),
        (LIMITS, "{low: [-1, -2, -3], high: [1, 2, 3]}"),
        ("scale: 0.5", "<<: {scale: 1}\n  scale: 5e-1"),
    ],
)
def test_other_spellings(clean, typed, tmp_path):
    assert read(CLEAN.replace(clean, typed), tmp_path) == read(CLEAN, tmp_path)


@pytest.mark.parametrize(
    ("clean", "typed", "named"),
    [
        ("scale: 0.25", "scale:0.25", "scale:0.25 in .*line 6, is unknown.*no value"),
        ("scale: 0.25", "scale: 0,25", r"\.25 in .*line 6, is unknown.*decimal point"),
        ("scale: 0.5", "scale: 0.5\n  scale: 1", "line 9: the key scale stands twice, first in line 8"),
        (LIMITS, "[[-1, -2, -3], [1, 2, 3]]", "line 9, .*length 2, got 3"),
        (LIMITS, "[[-1, 1], [-2, 2]]", "line 9, must be the ranges of 3 values"),
        (LIMITS, "[[-1, 1], [-2], [-3, 3]]", "line 9, .*length 2, got 1"),
        (LIMITS, "[[-1, -1], [1, 1]]\n  joints: [0, 1]", "line 9, .*the lows and then the highs"),
        ("[7, 8, 9]", "[7, 8, 7]", "line 3, lists a motor twice"),
        ("[7, 8, 9]", "[7, 8, 010]", "line 3: 010 is octal"),
        ("[20, 20, 5]", "&kp [20, 20, *kp]", "line 4: .*recursive"),
        ("[20, 20, 5]", "[20, 2O, 5]", "line 4, .*'2O'.*cannot be read"),
        ("[20, 20, 5]", "[20, 20, 5]  # à régler", "not plain UTF-8 text, in line 4"),
    ],
)
def test_a_slip_is_named_with_its_line(clean, typed, named, tmp_path):
    with pytest.raises(policyport.InputError, match=named):
        read(CLEAN.replace(clean, typed), tmp_path, "latin-1")

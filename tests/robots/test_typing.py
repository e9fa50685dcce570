"""A settings file as people type it gives the clean result, or a message with the line and the cause."""

import json
import re
from contextlib import suppress

import pytest
import yaml

import policyport
from policyport.files.yaml_files import read_yaml
from tests.robots.programs import Descriptors, Env, Gym, Lab, Sar, write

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
        ("[0.1, -0.4, 0]", "[.1, -.4, 0.]"),
        ("[20, 20, 5]", "[+2e1, .2e2, '5']"),
        (": 0.02", ":\t0.02\t# seconds"),
        (LIMITS, f"{LIMITS}\n---"),
        ("period", "date: 2026-13-01\nnotes: {time: 12:30}\ndamping: null\nperiod"),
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
        (LIMITS, "[[-1, -2, -3], [1, 2, 3]]", r"line 9, must be the ranges of 3 values.*\{low:"),
        (LIMITS, "[[-1, 1], [-2, 2]]", "line 9, must be the ranges of 3 values"),
        (LIMITS, "[[-1, 1], [-2], [-3, 3]]", "line 9, must be the ranges of 3 values"),
        (LIMITS, "[[-1, -1], [1, 1]]\n  joints: [0, 1]", "line 9, .*the lows and then the highs"),
        ("[7, 8, 9]", "[7, 8, 7]", "line 3, lists a motor twice"),
        ("[7, 8, 9]", "[7, 8, 010]", "line 3: 010 is octal"),
        ("[20, 20, 5]", "&kp [20, 20, *kp]", "line 4: .*recursive"),
        ("[20, 20, 5]", "[20, 2O, 5]", "line 4, .*'2O'.*cannot be read"),
        ("[20, 20, 5]", "[20, 20, 5]  # à régler", "not plain UTF-8 text, in line 4"),
        ("scale: 0.25", "scale", "scale in .*line 6, has no value"),
        ("[20, 20, 5]", "#[20, 20, 5]", "stiffness in .*line 4, has no value"),
        ("[20, 20, 5]", "[2:5, 20, 5]", "line 4, .*'2:5'.*cannot be read"),
        ("[20, 20, 5]", "[0_25, 20, 5]", "line 4, .*'0_25'.*cannot be read"),
        ("[20, 20, 5]", "[20, -20, 5]", "line 4, must not be below zero"),
        ("stiffness", "notes:\n  stiffness", "notes in .*line 4, is not read, but has stiffness under it"),
        ("motors", "joint_name", "line 3, is unknown.*Is it joint_names"),
        ("-0.4", "-0,4", "line 3, has 3 numbers, but there are 4 joints in default_position, line 2"),
        ("angular_velocity", "angular", "line 6, is named angular"),
        ("scale: 0.25", f"history: {10**20}", "line 6, is over the limit"),
        ("scale: 0.5", "<<: {scale: 1, scale: 2}", "line 8: the key scale stands twice"),
        ("scale: 0.5", "<<: {scale: 1}\n  <<: {scale: 2}", "line 9: the key << stands twice"),
        (LIMITS, "[.inf, -.inf]", "line 9, has a low bound above"),
        (LIMITS, "[.nan, 1]", "line 9, has a bound that is not a number"),
        (LIMITS, f"{LIMITS}\n---\nperiod: 1", "line 11: a second document"),
        ("period: 0.02", "period:0.02", "line 2: .*the key before it.*after each colon"),
    ],
)
def test_a_slip_is_named_with_its_line(clean, typed, named, tmp_path):
    with pytest.raises(policyport.InputError, match=named):
        read(CLEAN.replace(clean, typed), tmp_path, "latin-1")


def test_a_pasted_minus_is_named(tmp_path):
    with pytest.raises(policyport.InputError, match=r"line 2, .*MINUS SIGN"):
        read(CLEAN.replace("-0.4", "\N{MINUS SIGN}0.4"), tmp_path)


def test_json_with_tabs_is_read(tmp_path):
    assert read(json.dumps(yaml.safe_load(CLEAN), indent="\t"), tmp_path) == read(CLEAN, tmp_path)


def test_nesting_of_any_depth_is_refused(tmp_path):
    with pytest.raises(policyport.InputError, match="not valid YAML"):
        read("[" * 100_000, tmp_path)


def inputs_of(controller):
    return [(term["name"], term["size"]) for term in controller["observation"] if "size" in term]


@pytest.mark.parametrize("kind", [Gym, Lab, Sar, Env, Descriptors])
def test_no_misspelt_key_changes_a_controller(kind, tmp_path):
    """Each key in turn loses a letter. At worst that shows in the signature, as another input."""
    file, answers = kind().save(tmp_path), dict(getattr(kind, "answers", {}))
    text, clean = file.read_text(), policyport.inspect(file, settings=answers)["controller"]
    keys = list(re.finditer(r"\b[a-z_]{5,}(?=:\s)", text))
    assert len(keys) > 8
    for key in keys:
        file.write_text(text[: key.end() - 2] + text[key.end() - 1 :])
        with suppress(policyport.InputError):
            found = policyport.inspect(file, settings=answers)["controller"]
            assert found == clean or inputs_of(found) != inputs_of(clean), key[0]


@pytest.mark.parametrize(
    ("kind", "moved", "named"),
    [
        (Lab, "ranges", "ranges in .*line .* belongs under base_velocity"),
        (Env, "joint_pos", "belongs under init_state"),
        (Env, "leg", "leg in .*line .* belongs right under actuators"),
    ],
)
def test_a_key_that_is_indented_too_little_is_named(kind, moved, named, tmp_path):
    def move_out(section):
        for child in [x for x in section.values() if isinstance(x, dict)]:
            if isinstance(child.get(moved), dict) and "func" not in child[moved]:
                section[moved] = child.pop(moved)
            move_out(child)

    file = kind().save(tmp_path)
    move_out(settings := read_yaml(file))
    write(file, json.loads(json.dumps(settings)))
    with pytest.raises(policyport.InputError, match=named):
        policyport.inspect(file, settings=dict(getattr(kind, "answers", {})))

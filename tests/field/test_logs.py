"""Logs as people save them, in `diagnose` and in `verify --trace`."""

import duckdb
import numpy as np
import pytest

import policyport
from policyport.contract.manifest import Manifest
from policyport.field.log import read_log
from policyport.files.columns import Columns
from policyport.files.tables import read_table
from tests.conftest import ROOT
from tests.field.conftest import JOINTS
from tests.field.planting import DEGREES, columns_of, save_csv, save_npz
from tests.policies import all_policies

pytestmark = pytest.mark.xdist_group("field")


def read(robot, path, **columns):
    return read_log(Columns(read_table(path), Manifest.from_json(policyport.inspect(robot.bundle)), columns))


def by_joint_name(text):
    for at, name in enumerate(JOINTS):
        text = text.replace(f"obs_joint_position[{at}]", f"Joint_Position.{name}")
    return text


def with_index(text):
    return "\n".join(f"{at - 1 if at else ''},{line}" for at, line in enumerate(text.splitlines()))


SPELLINGS = {
    "from Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "decimal commas": lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ","),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 5),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "numpy's header": lambda text: f"# {text}",
    "a title": lambda text: f"Walk 7, in the lab,,\n\n{text}\n\n,,,\n",
    "a comma at each end": lambda text: text.replace("\n", ",\n"),
    "underscores": lambda text: text.replace("[", "_").replace("]", ""),
    "joint names": by_joint_name,
    "pandas' index": with_index,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_csv_as_people_save_it(robot, clean, tmp_path, spelling):
    path = save_csv(clean, tmp_path / "log")
    path.write_bytes(SPELLINGS[spelling](path.read_text()).encode())
    log = read(robot, path)
    for name, values in log.values.items():
        np.testing.assert_allclose(values, clean[name], atol=5.1e-5)
    assert (log.rounding, np.flatnonzero(log.starts).tolist()) == ("4 decimals", [0, 100])


def test_a_last_row_that_was_cut_short_is_no_finding(robot, clean, tmp_path):
    path = save_csv(clean, tmp_path / "log")
    text = path.read_text()
    for lost in (1, 4, 11, 70):
        path.write_text(text[:-lost])
        found = policyport.diagnose(robot.bundle, path)
        assert not found.findings and found.compared == 199


def test_numbered_episodes_may_start_before_the_log_and_a_time_may_be_anything(robot, clean, tmp_path):
    log = {name: x[9:] for name, x in clean.items() if name != "episode_start"} | {
        "episode": np.arange(9, 200) // 100
    }
    for time in (np.arange(191), 17.5, "noon"):
        assert not policyport.diagnose(
            robot.bundle, save_npz(log | {"time": time}, tmp_path / "log")
        ).findings
    assert policyport.verify(robot.bundle, trace=tmp_path / "log.npz").passed


def test_float16_and_columns_with_decimals_of_their_own_are_rounding(robot, clean, tmp_path):
    mixed = clean["obs_joint_position"].copy()
    mixed[:, 1] = mixed[:, 1].round(3)
    for log in ({name: x.astype("f2") for name, x in clean.items()}, clean | {"obs_joint_position": mixed}):
        assert not policyport.diagnose(robot.bundle, save_npz(log, tmp_path / "log")).findings


def test_verify_refuses_actions_that_are_not_finite(robot, clean, tmp_path):
    for wild, error in ((np.inf, policyport.VerificationError), (np.nan, policyport.InputError)):
        actions = clean["action"].copy()
        actions[50:70, 1] = wild
        with pytest.raises(error, match="step 50"):
            policyport.verify(robot.bundle, trace=save_npz(clean | {"action": actions}, tmp_path / "log"))


def test_rounding_hides_no_fault_in_an_extra_output_or_in_the_draws(tmp_path):
    subject, drawing = all_policies()["module-sampling"](tmp_path), tmp_path / "out"
    policyport.export(subject.source, drawing, **subject.options)
    for bundle, name in ((ROOT / "tests/bundles/format-1", "value"), (drawing, "drawn/action_torque")):
        trace = {
            key: x.round(5) if x.dtype == "f4" else x for key, x in np.load(bundle / "trace.npz").items()
        }
        assert policyport.verify(bundle, trace=save_npz(trace, tmp_path / "log"), target="onnx").passed
        with pytest.raises(policyport.VerificationError, match="rounding and gaps"):
            policyport.verify(
                bundle, trace=save_npz(trace | {name: trace[name] + 1}, tmp_path / "log"), target="onnx"
            )


def test_parquet_with_a_column_for_each_number_or_with_lists(robot, clean, tmp_path):
    table = duckdb.read_csv(str(save_csv(clean, tmp_path / "log", "%.9g")))
    lists = ", ".join(
        f"""[{", ".join(f'"{name}[{at}]"' for at in range(x.shape[1]))}] AS {name}"""
        for name, x in clean.items()
        if x.ndim > 1
    )
    for relation in (table, table.select(f"{lists}, episode_start")):
        relation.write_parquet(str(tmp_path / "log.parquet"))
        log = read(robot, tmp_path / "log.parquet")
        assert all(np.array_equal(x, clean[name]) for name, x in log.values.items()) and not log.rounding


def test_columns_of_other_names_are_mapped(robot, clean, tmp_path):
    path = save_csv(clean, tmp_path / "log")
    text = path.read_text().replace("obs_joint_position[", "q[")
    path.write_text(text.replace("obs_command[0],obs_command[1],obs_command[2]", "vx,vy,wz"))
    with pytest.raises(
        policyport.InputError, match=r"lacks obs_joint_position.*--column obs_joint_position="
    ):
        policyport.diagnose(robot.bundle, path)
    columns = {"obs_joint_position": "q[{}]", "obs_command": "vx, vy, wz"}
    assert policyport.diagnose(robot.bundle, path, columns=columns).compared == 200
    assert policyport.verify(robot.bundle, trace=path, columns=columns).passed


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda text: text.replace("0.5000", "fast", 1), "holds 'fast'"),
        (lambda text: text.replace("0.5000", '"1,500"', 1), "holds '1,500'"),
        (lambda text: text.replace("action[1]", "action[0]"), r"two columns named action\[0\]"),
        (lambda text: text.replace("action[0]", "action[4]"), r"lacks action\[0\]"),
        (lambda text: text.partition("\n")[2], "no row of names"),
        (lambda text: text.partition("\n")[0], "no row of names with rows of numbers"),
    ],
)
def test_a_csv_that_cannot_be_read_says_why(robot, clean, tmp_path, spoil, named):
    path = save_csv(clean, tmp_path / "log")
    path.write_text(spoil(path.read_text()))
    with pytest.raises(policyport.InputError, match=named):
        policyport.diagnose(robot.bundle, path)


@pytest.mark.parametrize(
    ("number", "rounding"),
    [("%.2f", "2 decimals"), ("%.6f", "6 decimals"), ("%.4g", "4 digits"), ("%.9g", "")],
)
def test_the_slack_covers_the_rounding_and_little_more(robot, clean, tmp_path, number, rounding):
    log = read(robot, save_csv(clean, tmp_path / "log", number))
    assert log.rounding.rpartition(" or ")[2] == rounding
    for name in ("obs_joint_velocity", "action"):
        errors = np.abs(log.values[name] - clean[name])
        assert (errors <= log.slack[name] + 1e-6).all() and log.slack[name].mean() <= 2.5 * errors.mean()


def test_verify_knows_rounding_from_a_fault(robot, clean, tmp_path):
    report = policyport.verify(robot.bundle, trace=save_csv(clean, tmp_path / "log", "%.3f", skip=5))
    assert "rounded to 3 decimals" in report.notes[-1] and not report.warnings
    wrong = clean["action"].copy()
    wrong[60, 2] += 0.02
    with pytest.raises(policyport.VerificationError, match=r"at step 55.*more than the log's rounding"):
        policyport.verify(
            robot.bundle, trace=save_csv(clean | {"action": wrong}, tmp_path / "log", "%.3f", skip=5)
        )
    wrong[60, 2] -= 0.0195
    with pytest.raises(policyport.VerificationError, match="at step 60"):
        policyport.verify(robot.bundle, trace=save_npz(clean | {"action": wrong}, tmp_path / "log"))


def test_verify_warns_of_readings_in_degrees_that_the_policy_was_really_given(robot, clean, tmp_path):
    log, policy = {name: x[:100] for name, x in clean.items()}, policyport.load(robot.bundle)
    log["obs_joint_position"] = log["obs_joint_position"] * np.float32(DEGREES)
    steps = ({name[4:]: x[at] for name, x in log.items() if name.startswith("obs_")} for at in range(100))
    log["action"] = np.array([policy.act(step) for step in steps])
    (warning,) = policyport.verify(robot.bundle, trace=save_npz(columns_of(log), tmp_path / "log")).warnings
    assert "obs_joint_position" in warning and "degrees" in warning

"""The Java class over JNI, on a desktop JVM. Neither the Android SDK nor LiteRT's Java library is used."""

import functools
import re
import shutil

import numpy as np
import pytest

import policyport
from policyport import InputError, package
from policyport.bundle.reading import open_bundle
from policyport.packaging.android import java
from policyport.packaging.android.clamping import clamped_spaces
from tests.packaging.android import (
    Built,
    assert_learns_like_pytorch,
    assert_replays_its_trace,
    build_driver,
    build_library,
    must,
    step_tensors,
)
from tests.policies.bundles import AWKWARD, RENAMED, trace_of
from tests.support import HAS_COMPILER, assert_same_action

pytestmark = [pytest.mark.xdist_group("deploy"), pytest.mark.skipif(not HAS_COMPILER, reason="needs cc")]

NAMES = ["lstm", AWKWARD, "sampling", "masked", "chunks"]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def built(bundles, tmp_path_factory):
    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp("android")
        package(bundles(name), "android", folder / "module")
        return Built.of(folder / "module", folder / "build")

    return build


def first_step(bundle):
    return [trace_of(bundle)[x["name"]][0] for x in step_tensors(bundle, "inputs")]


@pytest.mark.parametrize("name", NAMES)
def test_replays_a_trace(bundles, built, driver, name):
    assert_replays_its_trace(bundles(name), built(name), driver)


@pytest.mark.parametrize("name", [*NAMES, "int8"])
def test_the_self_test_passes(built, name):
    result = built(name).java(f"{built(name).package}.NativeBackend")
    assert result.returncode == 0 and int(result.stdout.split()[-2]) >= 100, result.stderr


@pytest.mark.parametrize(
    ("file", "right", "wrong", "message"),
    [
        ("Policy.java", "state.clear();", "", "action[0] is"),
        ("Policy.java", "FLOAT32, 16)", "FLOAT32, 17)", "built for another policy"),
    ],
)
def test_the_self_test_can_fail(built, tmp_path, file, right, wrong, message):
    good = built("lstm")
    source = next(good.module.rglob(file)).read_text()
    assert right in source
    (tmp_path / file).write_text(source.replace(right, wrong))
    must("javac", "-cp", good.folder, "-d", tmp_path, tmp_path / file)
    result = good.java(f"{good.package}.NativeBackend", before=[tmp_path])
    assert result.returncode == 1 and "IllegalStateException" in result.stderr and message in result.stderr


def test_bad_input_is_named_and_leaves_the_state(bundles, built, driver):
    obs, action = (trace_of(bundles("lstm"))[name] for name in ("obs", "action"))
    calls = [("act", x) for x in (obs[0], obs[1][:4], obs[1] * np.nan, obs[1])]
    _, short, nan, second = built("lstm").call(driver, "Policy", calls)
    assert short == "! java.lang.IllegalArgumentException: obs has 4 values, expected 5 values."
    assert "obs holds NaN" in nan
    assert_same_action(np.array(second), action[1])


@pytest.fixture(scope="module")
def lidar(tmp_path_factory):
    """It clamps four readings. The fifth reaches its state as it is, and the sixth its scores."""
    import torch

    class Driver(torch.nn.Module):
        def forward(self, obs, total):
            total = total + obs[:, :4].clamp(max=10).sum(1, keepdim=True) / 10 - 2 + obs[:, 4:5]
            return torch.cat([total, 5 + obs[:, 5:] - obs[:, 5:].abs()], 1).argmax(1).int(), total

    folder = tmp_path_factory.mktemp("lidar")
    options = {"example_state": torch.zeros(1), "settings": {"observation_bounds": "0,inf"}}
    policyport.export(Driver(), folder / "bundle", obs_shape=(6,), to="c", **options)
    package(folder / "bundle", "android", folder / "module")
    return Built.of(folder / "module", folder / "build")


def test_infinity_is_legal_where_the_space_allows_it_and_the_result_is_finite(lidar, driver):
    far = [np.inf] * 4  # which adds 2 to the total; the action is 0 once that is above 5
    refused = {
        "obs holds -Infinity, outside its space": [-np.inf, 9, 9, 9, 9, 0],
        "not be finite": [*far, np.inf, 0],
        "would not be finite": [*far, 0, np.inf],
    }
    steps = [[*far, 0, 0], *refused.values(), [*far, 0, 0], [*far, 0, 0]]
    first, *errors, second, third = lidar.call(driver, "Policy", [("act", obs) for obs in steps])
    assert [first, second, third] == [1, 1, 0]
    assert all(text in error for text, error in zip(refused, errors, strict=True))


def test_a_back_end_that_can_drop_a_nan_takes_only_what_the_policy_clamps(lidar, driver, tmp_path):
    source = next(lidar.module.rglob("NativeBackend.java")).read_text()
    (tmp_path / "NativeBackend.java").write_text(source.replace("= hasStatus();", "= false;"))
    blind = Built(lidar.module, shutil.copytree(lidar.folder, tmp_path / "build"))
    must("javac", "-cp", blind.folder, "-d", blind.folder, tmp_path / "NativeBackend.java")
    steps = [[*[np.inf] * 4, 0, 0], [0, 0, 0, 0, 0, np.inf]]
    clamped, other = blind.call(driver, "Policy", [("act", obs) for obs in steps])
    assert clamped == 1 and "obs holds Infinity, which the policy does not clamp" in other


def test_finds_the_infinities_that_a_policy_clamps(lidar):
    with open_bundle(lidar.module.with_name("bundle")) as bundle:
        (space,) = clamped_spaces(bundle).values()
    assert np.isinf(space.high).tolist() == [True] * 4 + [False] * 2 and np.isfinite(space.low).all()


def test_names_stay_text(bundles, built, driver):
    gait, _, *rest = first_step(bundles(AWKWARD))
    (error,) = built(AWKWARD).call(driver, "Policy", [("act", gait, [1], *rest)])
    assert f"{RENAMED['obs_pair_1']} has 1 values, expected 6" in error
    assert java.variables(["obs_a", "obsA", "int", "Result", "_9", "é"]) == (
        ["obsA", "obsA_2", "int_2", "result", "t_9", "t_"]
    )


def test_refuses_a_mask_that_allows_nothing(bundles, built, driver):
    name = "masked"
    *obs, mask = first_step(bundles(name))
    assert "action_mask allows no legal" in built(name).call(driver, "Policy", [("act", *obs, mask * 0)])[0]


def test_draws_its_own_noise(built, driver):
    import torch

    from tests.policies.modules import Sampling

    obs = np.linspace(-1, 1, 6, dtype="f4")
    calls = [("seed", 7), *[("act", obs)] * 3000, ("seed", 7), ("act", obs)]
    _, *results, _, again = built("sampling").call(driver, "Policy", calls)
    gears, torques, *_ = map(np.array, zip(*results, strict=True))
    out = 3 * Sampling().net(torch.tensor(obs)).detach()
    np.testing.assert_allclose(np.bincount(gears, minlength=3) / len(gears), out[:3].softmax(0), atol=0.04)
    np.testing.assert_allclose(np.arctanh(torques[:, 0]).std(), 0.3, atol=0.03)
    assert again == results[0]


@pytest.mark.parametrize("name", ["q-learning", "masked"])
def test_learns_like_pytorch(bundles, built, driver, name):
    assert_learns_like_pytorch(bundles(name), built(name), driver)


def test_refuses_an_action_outside_the_space(built, driver):
    obs, ones = np.zeros((64, 4)), np.ones(64)
    (error,) = built("q-learning").call(driver, "Trainer", [("train", obs, 2 * ones, ones, ones, obs, 0.1)])
    assert "action holds 2, outside its space of 0 to 1" in error


def test_cross_compiles_for_aarch64(built, tmp_path):
    must("aarch64-linux-gnu-gcc", "--version")
    cross = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc")
    library = build_library(built("lstm").module, tmp_path, *cross)
    assert library.read_bytes()[18:20] == (183).to_bytes(2, "little")  # EM_AARCH64
    exported = must("aarch64-linux-gnu-nm", "-D", "--defined-only", "--format=just-symbols", library)
    assert exported.split() == ["JNI_OnLoad"]


def test_the_litert_back_end_is_packaged_alone(bundles, tmp_path):
    module = tmp_path / "module"
    package(bundles("q-learning"), "android", module, backend="litert", java_package="com.example.walker")
    assets = {path.name: path.read_bytes() for path in module.glob("src/main/assets/com/example/walker/*")}
    assert assets == {path.name: path.read_bytes() for path in bundles("q-learning").rglob("*.tflite")}
    assert len(assets) == 3
    assert not (module / "src/main/cpp").exists()
    gradle = (module / "build.gradle.kts").read_text()
    assert "com.google.ai.edge.litert" in gradle and "cmake" not in gradle
    assert int(re.search(r"testOptions {\s*targetSdk = (\d+)", gradle)[1]) >= 24  # Android 15's least
    # Without their libraries these files can only be parsed.
    parse_only = ("-XDshould-stop.ifError=PARSE", "-XDshould-stop.ifNoError=PARSE", "-proc:none")
    must("javac", *parse_only, "-d", tmp_path, *module.rglob("*.java"))


def test_litert_needs_a_batch_of_one(copy_of, tmp_path):
    bundle = copy_of("doubling")
    policyport.export(bundle, bundle, to=["tflite", "c"], batch=4)
    with pytest.raises(InputError, match=r"takes 4 rows at once.*--batch 1"):
        package(bundle, "android", tmp_path / "module", backend="litert")
    assert "LiteRT was left out" in package(bundle, "android", tmp_path / "module").notes[0]

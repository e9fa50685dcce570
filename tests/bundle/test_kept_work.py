"""A bundle's settings, and a user's edits to its files, survive what is done to it later."""

import shutil

import numpy as np
import onnx
import pytest
import torch

import policyport
from policyport.files.reading import onnx_metadata
from tests.support import STORED_BUNDLE, manifest_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    out = tmp_path_factory.mktemp("kept")
    policyport.export(
        torch.nn.Linear(3, 2), out, obs_shape=(3,), to=["tflite"], batch=4, opset=16, tolerance=3e-3
    )
    return out


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "bundle")


def test_options_stay_until_they_are_changed(bundle):
    assert policyport.verify(bundle).tolerance == 3e-3
    assert policyport.export(bundle, bundle, to=["tflite"]).tolerance == 3e-3
    assert manifest_of(bundle)["targets"]["tflite"]["batch"] == 4
    policyport.export(bundle, bundle, batch=2)
    targets = manifest_of(bundle)["targets"]
    assert (targets["tflite"]["batch"], targets["onnx"]["settings"]["opset"]) == (2, "16")
    with pytest.raises(policyport.InputError, match="Add --to c"):
        policyport.export(bundle, bundle, prefix="walker")


@pytest.mark.parametrize(("name", "old"), [("report.html", "Verified"), ("policy.json", "pytorch")])
def test_an_edited_file_is_kept(name, old, bundle, exported):
    (bundle / name).write_text(edited := (bundle / name).read_text().replace(old, "my own words"))
    (warning,) = policyport.export(exported, bundle).warnings
    assert f"{name}.edited" in warning
    assert (bundle / f"{name}.edited").read_text() == edited
    assert not policyport.export(exported, bundle).warnings


def test_tuned_weights_outlive_whatever_replaces_their_bundle(tmp_path):
    def weights(folder):
        return (folder / "train/weights.bin").read_bytes()

    base, out, shown = tmp_path / "base", tmp_path / "out", tmp_path / "shown.npz"
    obs = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    np.savez(shown, obs=obs, action=obs[:, :1], episode_start=np.ones(100, bool))
    policyport.export(torch.nn.Linear(3, 1), base, obs_shape=(3,), train="imitation")
    policyport.finetune(base, out, trace=shown, steps=20)
    first = weights(out)
    policyport.export(out, out, opset=17)
    assert weights(out) == first and not list(out.glob("tuned.kept*"))
    (warning,) = policyport.finetune(base, out, trace=shown, steps=20, seed=1).report.warnings
    second = weights(out)
    assert "tuned.kept" in warning and weights(out / "tuned.kept") == first != second
    policyport.export(base, out)
    assert weights(out / "tuned.kept1") == second and policyport.verify(out / "tuned.kept1").passed
    assert not policyport.export(base, out).warnings


def test_an_earlier_releases_manifest_is_not_taken_for_edited(tmp_path):
    bundle = shutil.copytree(STORED_BUNDLE, tmp_path / "bundle")
    for _ in range(2):
        policyport.export(bundle, bundle)
    assert not list(bundle.glob("*.edited*"))


@pytest.mark.parametrize("target", ["onnx", "tflite"])
def test_an_edited_signature_is_refused(target, bundle):
    (bundle / "policy.json").write_text((bundle / "policy.json").read_text().replace('"obs"', '"x"'))
    with pytest.raises(policyport.InputError, match="--rename"):
        policyport.load(bundle, target)


def test_the_embedded_manifest_is_found_before_long_metadata(bundle):
    model = onnx.load(bundle / "policy.onnx")
    model.metadata_props.add(key="note", value="é" * 100_000)
    model.metadata_props.add(key="empty")
    onnx.save(model, bundle / "policy.onnx")
    assert onnx_metadata(bundle / "policy.onnx") == {x.key: x.value for x in model.metadata_props}
    test_an_edited_signature_is_refused("tflite", bundle)


@pytest.mark.parametrize("content", [b"", b"\xff" * 99, b"\x72\xff\xff\xff\x7f", b"\x3a" + b"\xff" * 10])
def test_another_target_loads_beside_a_damaged_onnx_file(content, bundle):
    (bundle / "policy.onnx").write_bytes(content)
    policyport.load(bundle, "tflite")

"""A bundle's settings, and a user's edits to its files, survive what is done to it later."""

import shutil

import pytest
import torch

import policyport
from tests.support import manifest_of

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


@pytest.mark.parametrize("target", ["onnx", "tflite"])
def test_an_edited_signature_is_refused(target, bundle):
    (bundle / "policy.json").write_text((bundle / "policy.json").read_text().replace('"obs"', '"x"'))
    with pytest.raises(policyport.InputError, match="--rename"):
        policyport.load(bundle, target)

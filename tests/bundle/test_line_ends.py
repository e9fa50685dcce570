"""A bundle whose line ends Git converted is refused, with that cause and a fix that works."""

import shutil
import subprocess
import warnings

import pytest

import policyport
from tests.support import STORED_BUNDLE


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_checkout_with_crlf(tmp_path):
    def git(*arguments):
        subprocess.run(["git", *arguments], cwd=tmp_path, check=True, capture_output=True)

    def check_out_as_on_windows():
        for file in bundle.glob("report.*"):
            file.unlink()
        git("-c", "core.autocrlf=true", "checkout", "--", ".")

    bundle = shutil.copytree(STORED_BUNDLE, tmp_path / "bundle")
    git("init"), git("add", ".")
    check_out_as_on_windows()
    with pytest.raises(policyport.VerificationError, match=r"report\.html.*CRLF.*`\* -text`"):
        policyport.verify(bundle)
    with pytest.raises(policyport.InputError, match=r"report\.json.*CRLF.*`\* -text`"):
        policyport.export(bundle, tmp_path / "more", to=["tflite"])
    (bundle / ".gitattributes").write_text("* -text\n")
    check_out_as_on_windows()
    assert policyport.verify(bundle, target="onnx").passed


@pytest.mark.parametrize(("added", "is_edited"), [(b"", False), (b"<p>Mine</p>", True)])
def test_line_ends_are_told_from_an_edit(tmp_path, added, is_edited):
    bundle = shutil.copytree(STORED_BUNDLE, tmp_path / "bundle")
    page = bundle / "report.html"
    page.write_bytes(page.read_bytes().replace(b"\n", b"\r\n") + added)
    with pytest.raises(policyport.VerificationError) as refusal:
        policyport.verify(bundle)
    assert ("CRLF" not in str(refusal.value)) == is_edited
    with warnings.catch_warnings(record=True):
        policyport.export(STORED_BUNDLE / "policy.onnx", bundle)
    assert (bundle / "report.html.edited").exists() == is_edited

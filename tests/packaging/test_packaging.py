"""What every kind of package refuses, and that none costs the user a file."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from policyport import InputError, package
from policyport.packaging.folder import whole_folder
from tests.support import snapshot

pytestmark = pytest.mark.xdist_group("deploy")


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("ios", {}, "Choose from: triton, tf-serving, android"),
        ("tf-serving", {}, "but not savedmodel. Add it with"),
        ("android", {}, "needs the target tflite or c"),
        ("android", {"backend": "litert"}, "but not tflite. Add it with"),
        ("android", {"backend": "nnapi"}, "Choose from: jni, litert"),
        ("triton", {"backend": "jni"}, "only for --for android"),
        ("triton", {"name": "../up"}, "cannot name a model"),
        ("triton", {"name": "a\nb"}, "cannot name a model"),
    ],
)
def test_refuses(bundles, tmp_path, kind, options, message):
    with pytest.raises(InputError, match=message):
        package(bundles("doubling"), kind, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("java_package", ["walker", "com.class.x", "com.a-b", "com..x", "a.b;c", "java.util"])
def test_refuses_a_java_package(bundles, tmp_path, java_package):
    with pytest.raises(InputError, match="is not a Java package"):
        package(bundles("lstm"), "android", tmp_path, java_package=java_package)


def test_refuses_a_model_and_a_changed_file(cli, copy_of, tmp_path):
    bundle = copy_of("doubling")
    (bundle / "policy.onnx").write_bytes(b"other")
    with pytest.raises(InputError, match="does not match its sha256"):
        package(bundle, "triton", tmp_path / "out")
    manifest = json.loads((bundle / "policy.json").read_text())
    (bundle / "policy.json").write_text(json.dumps(manifest | {"kind": "model"}))
    result = cli("package", bundle, "--for", "triton", "-o", tmp_path / "out")
    assert result.returncode == 2 and result.stderr.startswith("Error: This bundle holds a model")


def test_replaces_its_own_package(bundles, tmp_path):
    package(bundles("lstm"), "android", tmp_path / "again", java_package="old.name")
    for out in ("again", "fresh"):
        package(bundles("lstm"), "android", tmp_path / out)
    assert snapshot(tmp_path / "again") == snapshot(tmp_path / "fresh")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: (out / "src" / "Mine.java").write_text("mine"), "Mine.java is not policyport's"),
        (lambda out: (out / "empty").mkdir(), "empty is not policyport's"),
        (lambda out: (out / "link").symlink_to("absent"), "link is not policyport's"),
        (lambda out: (out / "README.md").write_text("mine"), "README.md was changed"),
        (lambda out: (out / ".policyport-package.json").write_text("[]"), "is not policyport's"),
        (lambda out: (shutil.rmtree(out), out.write_text("mine")), "is a file"),
    ],
)
def test_keeps_the_users_files(bundles, tmp_path, change, message):
    package(bundles("lstm"), "android", tmp_path / "out")
    change(tmp_path / "out")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=message):
        package(bundles("lstm"), "android", tmp_path / "out")
    assert snapshot(tmp_path) == before


KILLED = """
import os, sys
from pathlib import Path
from policyport.packaging import folder

out, event, can_exchange = Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "True"
def die(name, arguments):
    if name == event and (name != "os.rename" or arguments[1] == str(out)):
        os._exit(9)
if not can_exchange:
    folder._exchange = lambda first, second: False
with folder.whole_folder(out) as new:
    (new / "model").write_text("new")
    sys.addaudithook(die)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a swap in one step, and locks")
@pytest.mark.parametrize(
    ("event", "can_exchange", "left", "restored"),
    [("open", True, "old", "old"), ("shutil.rmtree", True, "new", "new"), ("os.rename", False, None, "old")],
)
def test_a_killed_writer_leaves_a_whole_package(tmp_path, event, can_exchange, left, restored):
    def write(name):
        with whole_folder(tmp_path / name) as new:
            (new / "model").write_text("old")

    write("out")
    command, model = (
        [sys.executable, "-c", KILLED, tmp_path / "out", event, str(can_exchange)],
        tmp_path / "out/model",
    )
    assert subprocess.run(command, check=False).returncode == 9
    assert (model.read_text() if model.exists() else None) == left
    write("other")
    assert model.read_text() == restored and sorted(x.name for x in tmp_path.iterdir()) == ["other", "out"]


def test_a_package_may_stand_in_its_bundle(copy_of):
    bundle = copy_of("doubling")
    assert (package(bundle, "triton", bundle).folder / "1/model.onnx").exists()


@pytest.mark.parametrize("kind", ["triton", "tf-serving", "android"])
def test_a_full_disk_changes_nothing(bundles, tmp_path, monkeypatch, kind):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    package(bundles("lstm"), kind, tmp_path / "earlier")
    before = snapshot(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", full)
    for out in ("earlier", "new/deeper"):
        with pytest.raises(InputError, match="No space left"):
            package(bundles("lstm"), kind, tmp_path / out)
    assert snapshot(tmp_path) == before

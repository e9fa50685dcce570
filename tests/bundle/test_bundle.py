"""A bundle appears whole or not at all, and a user's own files are never touched."""

import errno
import json
import os
import resource
import shutil
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

import policyport
from policyport.bundle.reading import open_bundle
from policyport.bundle.staging import staged
from policyport.contract.findings import note
from policyport.contract.manifest import Manifest
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.onnx import read_graph
from policyport.workflows.publish import write_targets
from tests.support import STORED_BUNDLE, TARGETS, manifest_of, snapshot


def write(out, label, names=("policy.onnx", "c/policy.c")):
    with open_bundle(STORED_BUNDLE) as stored, staged(out) as staging:
        for name in names:
            (staging.folder / name).parent.mkdir(exist_ok=True)
            (staging.folder / name).write_text(label)
        staging.commit(replace(stored.manifest, findings=(note("test", label),)))


def read(out):
    """The label of the bundle, all of whose files must carry it."""
    with open_bundle(out) as bundle:
        bundle.check()
        (label,) = {(out / name).read_text() for name in bundle.manifest.files} | set(bundle.manifest.notes)
    return label


def test_replacing_removes_only_what_the_old_manifest_lists(tmp_path):
    write(tmp_path, "old", ("policy.onnx", "c/policy.c", "saved_model/saved_model.pb"))
    (tmp_path / "c/main.c").write_text("mine")
    write(tmp_path, "new", ["policy.onnx"])
    assert set(map(str, snapshot(tmp_path))) == {"policy.json", "policy.onnx", "c", "c/main.c"}


@pytest.mark.parametrize("name", ["policy.onnx", "policy.json", "c"])
def test_a_users_file_in_the_way_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(policyport.InputError, match="Move it away"):
        write(tmp_path, "new")
    assert snapshot(tmp_path) == {Path(name): b"{}"}


def test_a_link_out_of_the_bundle_is_not_followed(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/c").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(policyport.InputError, match="leads out"):
        write(tmp_path / "out", "new")
    assert not snapshot(tmp_path / "elsewhere")


def test_a_failure_leaves_no_new_folder(tmp_path):
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "a/b"):
        raise KeyboardInterrupt
    assert not snapshot(tmp_path)


def test_a_kill_at_any_file_operation_leaves_one_whole_bundle(tmp_path):
    labels = []
    for countdown in range(200):
        out = tmp_path / str(countdown)
        write(out, "old")
        (out / "notes.txt").write_text("mine")
        killed = _write_until(out, countdown)
        labels.append(read(out))
        write(out, "next")
        assert set(map(str, snapshot(out))) == {"policy.json", "policy.onnx", "c", "c/policy.c", "notes.txt"}
        if not killed:
            break
    assert not killed
    assert labels == sorted(labels, reverse=True)
    assert labels.count("old") > 10
    assert labels.count("new") > 10


def _write_until(out, countdown):
    """Writes in a process that is killed at the given file operation. Says whether it was."""

    def watch(event, arguments):
        nonlocal countdown
        if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and str(out) in str(
            arguments[0]
        ):
            countdown -= 1
            if countdown < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    try:
        sys.addaudithook(watch)
        write(out, "new", ("policy.onnx", "policy.tflite", "train/step.onnx"))
        os._exit(0)
    finally:
        os._exit(1)


def test_a_full_disk_leaves_the_old_bundle(tmp_path, monkeypatch):
    write(tmp_path, "old")
    before = snapshot(tmp_path)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(policyport.InputError, match="No space left"):
        write(tmp_path, "new")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_that_cannot_write_all_of_its_file_fails_clearly(tmp_path, target):
    policy = PolicyGraph(
        read_graph(STORED_BUNDLE / "policy.onnx"), Manifest.from_json(manifest_of(STORED_BUNDLE))
    )
    write(tmp_path, "old")
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(policyport.InputError, match="File too large"), staged(tmp_path) as staging:
        write_targets(policy, [target], staging.folder, TargetOptions())  # imports what it needs
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            (staging.folder / "again").mkdir()
            write_targets(policy, [target], staging.folder / "again", TargetOptions())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(tmp_path) == before


def test_writers_and_readers_at_once_never_see_a_mix(tmp_path):
    write(tmp_path, "first")
    seen, failures = set(), []

    def work(label):
        try:
            for _ in range(15):
                write(tmp_path, label, ("policy.onnx", f"{label}/file"))
                seen.add(read(tmp_path))
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(label,)) for label in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
    assert seen <= set("abc")
    assert len(snapshot(tmp_path)) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "format_version 4.*Upgrade"),
        ({"files": {"../outside": "0"}}, "not inside the bundle"),
        ({"signature": None}, "not a valid policyport manifest"),
        ({"observation_space": {"type": "Discrete", "n": 2, "start": 0}}, "disagree"),
    ],
)
def test_a_wrong_manifest_is_refused(tmp_path, change, message):
    bundle = shutil.copytree(STORED_BUNDLE, tmp_path / "bundle")
    (bundle / "policy.json").write_text(json.dumps(json.loads((bundle / "policy.json").read_text()) | change))
    with pytest.raises(policyport.InputError, match=message):
        policyport.load(bundle)


def test_a_changed_file_is_refused(tmp_path):
    bundle = shutil.copytree(STORED_BUNDLE, tmp_path / "bundle")
    with (bundle / "policy.onnx").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(policyport.InputError, match=r"policy\.onnx .* sha256"):
        policyport.load(bundle)


def test_a_manifest_that_an_editor_saved_still_loads(tmp_path):
    bundle = shutil.copytree(STORED_BUNDLE, tmp_path / "my bündle")
    text = (bundle / "policy.json").read_text().replace('"format_version": 1', '"format_version": "1"')
    (bundle / "policy.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert policyport.load(bundle).manifest == policyport.load(STORED_BUNDLE).manifest

"""A bundle's C runs only if this machine wrote it, or the user trusts it."""

import json
import shutil

import platformdirs
import pytest
import torch

import policyport
from policyport.files.reading import sha256
from tests.support import HAS_COMPILER, STORED_BUNDLE

pytestmark = pytest.mark.skipif(not HAS_COMPILER, reason="needs a C compiler")

QUICK = {"seconds": 0.001, "batch": 2}
COMMANDS = {
    "bench": lambda bundle, **trust: policyport.bench(bundle, **QUICK, **trust),
    "finetune": lambda bundle, **trust: policyport.finetune(
        bundle, bundle.parent / "f", env="CartPole-v1", steps=1, **trust
    ),
    "embedded": lambda bundle, **trust: policyport.package(bundle, "embedded", bundle.parent / "e", **trust),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    folder = tmp_path_factory.mktemp("trust") / "bundle"
    policyport.export(net, folder, obs_shape=(4,), head="argmax", to="c,tflite", train="dqn", prefix="arm")
    return folder


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


def add_to(bundle, name, code, listed=True):
    """Change a file as its author could, so that the manifest shows no damage."""
    with (bundle / name).open("a") as file:
        file.write(code)
    manifest = json.loads((bundle / "policy.json").read_text())
    manifest["files"][name] = sha256(bundle / name)
    if not listed:
        del manifest["files"][name]
    (bundle / "policy.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_added_code_runs_only_with_trust(bundle, command, tmp_path):
    mark = tmp_path / "ran"
    opening = f'fclose(fopen({json.dumps(str(mark))}, "w"));'
    code = f"#include <stdio.h>\n__attribute__((constructor)) static void mark(void) {{ {opening} }}\n"
    add_to(bundle, "c/policy.c", code)
    with pytest.raises(policyport.InputError, match=r"did not write c/policy\.c in .* pass --trust"):
        command(bundle)
    assert not mark.exists()
    command(bundle, trust=True)
    assert mark.exists()


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(
    "name", ["c/policy.h", "train/train_act.c", "train/train_step.h", "train/train_step.json"]
)
def test_every_compiled_file_counts(bundle, name, listed):
    add_to(bundle, name, "\n", listed)
    with pytest.raises(policyport.InputError, match=f"did not write {name} in .* --target"):
        policyport.bench(bundle)


def test_other_targets_need_no_trust(bundle, tmp_path):
    add_to(bundle, "c/policy.c", "#error\n")
    assert [timing.target for timing in policyport.bench(bundle, target="onnx", **QUICK).timings] == ["onnx"]
    with pytest.raises(policyport.InputError, match=r"--trust.*--backend litert"):
        policyport.package(bundle, "android", tmp_path / "app")
    assert policyport.package(bundle, "android", tmp_path / "app", backend="litert").folder.is_dir()
    policyport.export(bundle, bundle, to="c")
    assert policyport.bench(bundle, target="c", **QUICK).timings


def test_without_the_record_only_what_can_be_written_again_is_trusted(bundle, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    # A home folder that holds nothing, and takes nothing.
    monkeypatch.setattr(platformdirs, "user_state_path", lambda _: tmp_path / "file")
    plain = shutil.copytree(STORED_BUNDLE, tmp_path / "plain")
    policyport.export(plain, plain, to="c")
    assert policyport.bench(plain, target="c", **QUICK).timings
    with pytest.raises(policyport.InputError, match="did not write train/train_act"):
        policyport.bench(bundle)

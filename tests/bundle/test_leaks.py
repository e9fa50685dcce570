"""Nothing that ships holds a folder of the exporting machine, or a row of the user's recording."""

import getpass
import re

import numpy as np
import onnx
import pytest
import torch

import policyport
from policyport.bundle.folders import overwrite_folders
from policyport.bundle.reading import open_bundle
from policyport.files.paths import without_folders
from policyport.frontends.onnx import reading
from policyport.graph import tidy
from policyport.packaging.made_up import made_up_steps
from policyport.packaging.self_test import record
from policyport.targets.base import PolicyGraph
from tests.policies.formulas import Formula
from tests.support import AVAILABLE, HAS_COMPILER, manifest_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ENVIRONMENT = "import gymnasium\ndef make():\n    return gymnasium.make('Pendulum-v1')\n"
NETWORK = """<ir_version: 8, opset_import: ["": 18]>
    policy (float[N, 3] obs) => (float[N, 1] action) <float[3, 1] w = {1, -2, 0.3}> {
        hidden = MatMul(obs, w)
        action = Tanh(hidden)
    }"""
TARGETS = [target for target in AVAILABLE if target != "wasm"]
KINDS = {"triton": "onnx", "godot": "onnx", "unity": "onnx", "tf-serving": "savedmodel", "android": "c"}


def holding(folder, pattern):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [str(path.relative_to(folder)) for path in files if re.search(pattern, path.read_bytes())]


def leaking(folder):
    return holding(folder, rb"(?i)jane|secret")


def export_from_a_private_folder(root, out, **options):
    """The source names its folder wherever an ONNX file can hold text."""
    folder = root / "Jane Doe" / "secret (2)"
    folder.mkdir(parents=True)
    (folder / "envs.py").write_text(ENVIRONMENT)
    model, script = onnx.parser.parse_model(NETWORK), str(folder / "train.py")
    graph = model.graph
    model.producer_name = graph.name = script
    for part in (model, graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
        part.doc_string = f'File "{script}", line 3'
        part.metadata_props.add(key="stack_trace", value=script)
    for number, node in enumerate(graph.node):
        node.name = f"{script}:{number}"
    graph.node[0].output[0] = graph.node[1].input[0] = str(folder / "hidden")
    onnx.helper.set_model_props(
        model, {"run": str(folder), "log": r"C:\Users\Jane Doe\log.txt", "topic": "/arm/joints"}
    )
    onnx.save(model, folder / "policy.onnx")
    options |= {"env": f"{folder}/envs.py:make", "episodes": 1, "head": "clip"}
    policyport.export(folder / "policy.onnx", out, **options)


def package_for_all(bundle, out):
    for kind, target in (KINDS | {"embedded": "c"}).items():
        if target in manifest_of(bundle)["targets"]:
            settings = {"scale_actions": True} if kind == "godot" else None
            policyport.package(bundle, kind, out / kind, settings=settings)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("from /home/Jane Doe/runs/stats.pkl, as saved.", "from stats.pkl, as saved."),
        (r"C:\Users\Jane Doe\model.pt", "model.pt"),
        ("jane/project/envs.py:make", "envs.py:make"),
        ('{"run": "/Users/jane/run"}', '{"run": "(folder)"}'),
        ("in ~/jane.", "in (folder)."),
        *(
            (text, text)
            for text in ("/actor/0/Gemm", "ALE/Pong-v5", "/dev/ttyUSB0", "https://a.org/home/b.py")
        ),
    ],
)
def test_a_path_is_cut_to_its_files_name(text, expected):
    assert without_folders(text) == expected


def test_no_byte_of_a_bundle_or_package_names_a_folder(tmp_path):
    out = tmp_path / "shipped"
    export_from_a_private_folder(tmp_path, out / "bundle", to=TARGETS, train="imitation")
    assert manifest_of(out / "bundle")["metadata"] == {
        "run": "(folder)",
        "log": "log.txt",
        "topic": "/arm/joints",
    }
    package_for_all(out / "bundle", out)
    assert leaking(out) == []


def test_a_sources_metadata_does_not_name_the_user(tmp_path, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "jane")
    model = onnx.parser.parse_model(NETWORK)
    onnx.helper.set_model_props(model, {"exported_by": "jane@laptop", "author": "A lab"})
    onnx.save(model, tmp_path / "source.onnx")
    policyport.export(tmp_path / "source.onnx", tmp_path / "out")
    assert manifest_of(tmp_path / "out")["metadata"] == {"author": "A lab"} and not leaking(tmp_path / "out")


@pytest.mark.slow
def test_nothing_made_from_a_stored_bundle_keeps_its_folders(tmp_path, monkeypatch):
    stored, out = tmp_path / "stored", tmp_path / "shipped"
    with monkeypatch.context() as unguarded:
        unguarded.setattr(PolicyGraph, "__post_init__", lambda policy: None)
        unguarded.setattr(tidy, "strip_origins", lambda model, variables: None)
        unguarded.setattr(reading, "strip_origins", lambda model: None)
        export_from_a_private_folder(tmp_path, stored, to=TARGETS, train="imitation")
    assert {"policy.onnx", "policy.tflite", "train/train_step.onnx"} <= set(leaking(stored))
    package_for_all(stored, out)
    policyport.export(stored, out / "extended", to=["tflite"])
    policyport.finetune(stored, out / "tuned", trace=stored / "trace.npz", steps=5)
    assert leaking(out) == []
    assert policyport.verify(out / "extended", target=["onnx", "tflite"]).passed


class Dosing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))

    def forward(self, obs):
        return torch.distributions.Normal(self.net((obs - 80) / 40) + 1, 0.1).sample()


@pytest.mark.skipif(not HAS_COMPILER, reason="needs cc")
@pytest.mark.parametrize("precision", [{}, {"precision": "int8", "max_error": 0.1}], ids=["float32", "int8"])
def test_no_package_holds_a_recorded_value(tmp_path, precision):
    torch.manual_seed(0)
    policy, out = Dosing(), tmp_path / "shipped"
    patients = np.random.default_rng(0).normal([60, 80, 120, 7], [15, 12, 20, 1], (100, 4)).astype(np.float32)
    doses = (policy.net((torch.tensor(patients) - 80) / 40) + 1).detach().numpy()
    np.savez(tmp_path / "ward.npz", obs=patients, action=doses, episode_start=np.ones(100, bool))
    bundle, targets = tmp_path / "bundle", ["c"] if precision else TARGETS
    policyport.export(policy, bundle, trace=tmp_path / "ward.npz", sample=True, to=targets, **precision)
    for kind in ["android", "embedded", *(["tf-serving"] if "savedmodel" in targets else [])]:
        policyport.package(bundle, kind, out / kind)
    pairs = (re.escape(row[:2].astype(order).tobytes()) for row in patients for order in ("<f4", ">f4"))
    assert holding(out, b"|".join(pairs)) == []

    with open_bundle(bundle) as stored:
        recording = record(stored, "c", capacity=8)
    obs, noise = recording.steps.inputs.values()
    assert not np.isin(obs, patients).any() and (noise == 0).any() and (noise != 0).any()
    original = (policy.net((torch.tensor(obs) - 80) / 40) + 1).detach().numpy() + 0.1 * noise
    low, high = np.moveaxis(recording.bounds["action"], -1, 0)
    assert ((low <= original) & (original <= high)).all()
    assert not ((low <= 1.2 * original) & (1.2 * original <= high)).all()


def test_a_made_up_row_of_flags_is_not_the_most_common_record(tmp_path):
    torch.manual_seed(0)
    policy = Formula(lambda flags, net: net(flags.float()), torch.nn.Linear(24, 1))
    records = np.tile(np.random.default_rng(0).random(24) < 0.4, (300, 1))
    actions = policy(torch.tensor(records)).detach().numpy()
    np.savez(tmp_path / "ward.npz", obs=records, action=actions, episode_start=np.ones(300, bool))
    policyport.export(policy, tmp_path / "bundle", trace=tmp_path / "ward.npz")
    with open_bundle(tmp_path / "bundle") as stored:
        rows = made_up_steps(stored, 256).inputs["obs"]
    assert len(rows) == 256 and not (rows == records[0]).all(axis=1).any()


def test_in_c_a_folder_is_overwritten_only_in_comments(tmp_path):
    file, code = (
        tmp_path / "policy.c",
        "int policy_act(const policy_inputs *in); /* one */ int b; /* two */\n",
    )
    file.write_text(f"/* jane/policy_inputs */\n{code}")
    overwrite_folders(file, ["/home/jane/policy_inputs", "one */ int b; /* two"])
    assert file.read_text() == f"/* dir0______________ */\n{code}"

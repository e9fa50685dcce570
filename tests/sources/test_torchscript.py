"""TorchScript beyond the table of policies: what its state becomes, and what is refused."""

import io
import zipfile

import numpy as np
import onnxruntime
import pytest
import torch
from torch import Tensor, nn

import policyport
from policyport import InputError, inspect
from tests.policies.modules import call, mlp
from tests.policies.torchscript import LstmInBuffers
from tests.support import manifest_of, names_of

OBS = np.linspace(-1, 1, 5, dtype="f4")


def export(source, folder, **options):
    policyport.export(source, folder / "out", **{"obs_shape": (5,), **options})
    return policyport.load(folder / "out")


def test_a_used_module_is_left_as_it_is_and_its_reset_starts_episodes(tmp_path):
    script = torch.jit.script(LstmInBuffers())
    call(script, OBS)
    before = script.hidden_state.clone()
    policy = export(script, tmp_path)
    assert script.training
    assert torch.equal(script.hidden_state, before)
    assert names_of(tmp_path / "out", "inputs") == ["obs", "state_cell_state", "state_hidden_state"]
    assert manifest_of(tmp_path / "out")["targets"]["onnx"]["batch"] is None
    script.reset_memory()
    np.testing.assert_allclose(policy.act(OBS), call(script, OBS), atol=1e-6)


class Totals(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.calls = torch.zeros(1, 5), 0

    def forward(self, x):
        self.calls += 1
        if self.calls % 1000 == 0:
            print(self.calls)
        self.total = self.total + x
        return self.total


def test_memory_that_is_not_blank_and_has_no_reset_is_asked_about(tmp_path):
    script = torch.jit.script(Totals())
    call(script, OBS)
    with pytest.raises(policyport.MissingFacts, match="memory in total,") as asked:
        export(script, tmp_path)
    assert list(asked.value.facts) == ["initial_memory"]
    np.testing.assert_allclose(export(script, tmp_path, settings={"initial_memory": "zeros"}).act(OBS), OBS)


class Smoothed(nn.Module):
    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return x + h, (x + h) / 2


def test_a_state_that_no_layer_sizes_needs_an_example(tmp_path):
    script = torch.jit.script(Smoothed())
    with pytest.raises(InputError, match=r"forward takes x, h.*example_state="):
        export(script, tmp_path)
    policy = export(script, tmp_path, example_state=torch.ones(5).double())
    np.testing.assert_allclose([policy.act(OBS), policy.act(OBS)], [OBS + 1, OBS + (OBS + 1) / 2], atol=1e-6)


class OwnStart(Smoothed):
    @torch.jit.export
    def initial_state(self, rows: int) -> Tensor:
        return torch.full((rows, 5), 3.0)


def test_a_state_starts_as_the_module_says(tmp_path):
    np.testing.assert_allclose(export(torch.jit.script(OwnStart()), tmp_path).act(OBS), OBS + 3, atol=1e-6)


class OptionalState(nn.Module):
    def forward(self, x: Tensor, h: Tensor | None = None) -> tuple[Tensor, Tensor]:
        total = x if h is None else x + 2 * h
        return total, total.tanh()


def test_an_optional_state_starts_as_none(tmp_path):
    policy = export(torch.jit.script(OptionalState()), tmp_path)
    np.testing.assert_allclose([policy.act(OBS), policy.act(OBS)], [OBS, OBS + 2 * np.tanh(OBS)], atol=1e-6)


class TwoInputs(nn.Module):
    def forward(self, joints: Tensor, history: Tensor) -> Tensor:
        return torch.mv(history, joints)  # with no batch axis


def test_several_inputs_without_a_batch_axis(tmp_path):
    obs = {"history": np.arange(10, dtype="f4").reshape(2, 5), "joints": OBS}
    policy = export(torch.jit.script(TwoInputs()), tmp_path, obs_shape=None, example=obs)
    np.testing.assert_allclose(policy.act(obs), obs["history"] @ OBS, atol=1e-5)


class WithDevice(nn.Module):
    def forward(self, x):
        return x + torch.ones(5, device="cpu")


def test_a_file_traced_on_a_gpu(tmp_path):
    traced = torch.jit.trace(nn.Sequential(WithDevice(), mlp(5, 2)), torch.zeros(1, 5))
    file, text = tmp_path / "gpu.pt", {b'"cpu"': b'"cuda:0"', b"X\x03\0\0\0cpu": b"X\x06\0\0\0cuda:0"}
    with zipfile.ZipFile(io.BytesIO(traced.save_to_buffer())) as saved, zipfile.ZipFile(file, "w") as edited:
        for name in saved.namelist():
            data = saved.read(name)
            for old, new in text.items():
                data = data.replace(old, new) if name.endswith((".py", "/data.pkl")) else data
            edited.writestr(name, data)
    assert all(new in file.read_bytes() for new in text.values())
    np.testing.assert_allclose(export(file, tmp_path).act(OBS), call(traced, OBS), atol=1e-6)
    assert "WithDevice" in inspect(str(file))["classes"]


class ReadsAMap(nn.Module):
    def forward(self, x):
        heights = torch.arange(9.0).view(1, 1, 3, 3)
        return nn.functional.grid_sample(heights, x.view(1, 1, 2, 2), align_corners=True).flatten(1)


def test_the_batch_stays_fixed_where_it_cannot_be_freed(tmp_path):
    policy = export(torch.jit.script(ReadsAMap()), tmp_path, obs_shape=(4,))
    assert policy.manifest["targets"]["onnx"]["batch"] == 1
    assert onnxruntime.InferenceSession(tmp_path / "out/policy.onnx").get_inputs()[0].shape == [1, 4]
    rows = np.sin(np.arange(12, dtype="f4")).reshape(3, 4)
    np.testing.assert_allclose(policy.predict(rows)[0], [call(ReadsAMap(), row) for row in rows], atol=1e-5)


class Branches(nn.Module):
    def forward(self, x):
        return -x if x.sum() > 1e6 else x  # no made-up input would show it


class BranchesOnACopy(nn.Module):
    def forward(self, x):
        copy = torch.zeros(2, 5)
        copy[:1] = x
        return -x if copy.sum() > 1e6 else x


@pytest.mark.parametrize("kind", [Branches, BranchesOnACopy])
def test_a_branch_that_no_usual_input_takes_is_kept(kind, tmp_path):
    policy = export(torch.jit.script(kind()), tmp_path)
    for obs in (OBS, OBS + 1e6):
        np.testing.assert_array_equal(policy.act(obs), call(kind(), obs))


class Lists(nn.Module):
    def forward(self, x):
        values: list[float] = x[0].tolist()
        return -x if values[0] > 1e6 else x


class Selects(nn.Module):
    def forward(self, x):
        return x / x[x < 1e6].numel()


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return -x if self.steps > 100_000 else x


class Grows(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = torch.zeros(0, 5)

    def forward(self, x):
        self.seen = torch.cat([self.seen, x])
        return self.seen.mean(0, keepdim=True)


class CallsPython(nn.Module):
    @torch.jit.ignore
    def helper(self, x: Tensor) -> Tensor:
        return x

    def forward(self, x):
        return self.helper(x)


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class NoForward(nn.Module):
    @torch.jit.export
    def act(self, x):
        return x


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Lists, "a list or a shape of a tensor's value"),
        (Selects, "a list or a shape of a tensor's value"),
        (Counts, "`steps` is a plain value that changes"),
        (Grows, "`seen` changes its shape"),
        (CallsPython, "calls Python"),
        (Noisy, "draws random numbers"),
        (NoForward, "no forward method, only: act"),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused(kind, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(torch.jit.script(kind()), tmp_path)


class Writes(nn.Module):
    def __init__(self, file):
        super().__init__()
        self.file = str(file)

    def forward(self, x):
        torch.save(x, self.file)
        return x


def test_a_module_that_touches_files_never_runs(tmp_path):
    torch.jit.script(Writes(tmp_path / "written")).save(tmp_path / "policy.pt")
    with pytest.raises(InputError, match=r"read or write files: torch\.save"):
        export(tmp_path / "policy.pt", tmp_path)
    assert not (tmp_path / "written").exists()


def test_bad_files_and_shapes(tmp_path):
    file = tmp_path / "policy.pt"
    torch.jit.script(mlp(5, 2)).save(file)
    with pytest.raises(InputError, match="Pass --obs-shape"):
        export(file, tmp_path, obs_shape=None)
    with pytest.raises(InputError, match=r"float32\[1, 7\] .*1x7 and 5x2.*--obs-shape"):
        export(file, tmp_path, obs_shape=(7,))
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(InputError, match="truncated"):
        export(file, tmp_path)

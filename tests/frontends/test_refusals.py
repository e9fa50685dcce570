"""A refusal of a PyTorch policy names the true cause, and the user's own line."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import policyport
from policyport import InputError
from tests.policies.formulas import Formula
from tests.policies.modules import call, mlp

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ROWS = torch.linspace(-2, 2, 12).reshape(4, 3)


def running_best(obs):
    return obs.cummax(dim=1).values


def volume(obs):
    return torch.linalg.det(obs.reshape(-1, 2, 2))[:, None]


def test_an_op_that_the_exporter_lacks_comes_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"aten.cummax.* at .*test_refusals.py:\d+: return obs.cummax"):
        policyport.export(Formula(lambda obs: running_best(obs) + 1), tmp_path, obs_shape=(4,))


def test_a_script_gives_the_line_too(tmp_path):
    with pytest.raises(InputError, match=r"(?s)aten.cummax.*test_refusals.py.*obs.cummax"):
        policyport.export(torch.jit.script(running_best), tmp_path, obs_shape=(4,))


def test_an_op_that_a_target_lacks_comes_with_its_line_which_no_file_holds(tmp_path):
    with pytest.raises(InputError, match=r"Det in .*\n +at .*test_refusals.py:\d+: return torch.linalg.det"):
        policyport.export(Formula(volume), tmp_path, obs_shape=(4,), to=["tflite"])
    policyport.export(Formula(volume), tmp_path, obs_shape=(4,))
    assert not any(b"test_refusals" in file.read_bytes() for file in tmp_path.iterdir())


def dynamic():
    return quantization.quantize_dynamic(mlp(3, 4, 2).eval(), {nn.Linear})


def with_stubs(prepare, config):
    policy = quantization.QuantWrapper(mlp(3, 4, 2))
    policy.qconfig = config
    prepared = prepare(policy)
    prepared(ROWS)
    return prepared.eval()


def observed():
    return with_stubs(quantization.prepare, quantization.default_qconfig)


def trained_for_it():
    return with_stubs(quantization.prepare_qat, quantization.get_default_qat_qconfig())


def by_fx():
    prepared = quantize_fx.prepare_fx(
        mlp(3, 4, 2).eval(), quantization.get_default_qconfig_mapping(), (ROWS,)
    )
    prepared(ROWS)
    return quantize_fx.convert_fx(prepared)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (dynamic, "already quantised"),
        (lambda: quantization.convert(observed()), "already quantised"),
        (by_fx, "already quantised"),
        (lambda: torch.jit.script(dynamic()), "already quantised"),
        (lambda: Formula(lambda obs, net: net(obs), torch.jit.trace(by_fx(), ROWS)), "already quantised"),
        (observed, "prepared for being quantised"),
        (trained_for_it, "trained for being quantised"),
        (lambda: torch.jit.trace(trained_for_it(), ROWS, check_trace=False), "trained for being quantised"),
    ],
)
def test_quantisation_is_named(build, cause, tmp_path):
    with pytest.raises(InputError, match=f"^The policy (is|was) {cause}.*--precision int8"):
        policyport.export(build(), tmp_path, obs_shape=(3,))


def test_quantised_weights_are_named(tmp_path):
    torch.save(dynamic().state_dict(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match="already quantised"):
        policyport.export(torch.nn.Linear(3, 2), tmp_path / "out", weights=tmp_path / "weights.pt")


def test_the_way_on_from_fake_quantisation_works(tmp_path):
    actor = trained_for_it().apply(quantization.disable_fake_quant).apply(quantization.disable_observer)
    policyport.export(actor, tmp_path, obs_shape=(3,))
    obs = ROWS[0].numpy()
    np.testing.assert_allclose(policyport.load(tmp_path).act(obs), call(actor, obs), atol=1e-6)


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
def test_a_quantised_onnx_file_is_named(domain, tmp_path):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 18, "com.microsoft": 1]>
        policy (float[N, 3] obs) => (float[N, 3] action) <float scale = {{0.1}}, uint8 zero = {{128}}> {{
            rounded = {domain}QuantizeLinear(obs, scale, zero)
            action = DequantizeLinear(rounded, scale, zero)
        }}""")
    with pytest.raises(InputError, match=r"already quantised.*--precision int8"):
        policyport.export(model, tmp_path, to=["tflite"])

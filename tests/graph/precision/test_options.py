import pytest

import policyport
from tests.policies.modules import mlp
from tests.support import STORED_BUNDLE

TRACE = STORED_BUNDLE / "trace.npz"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "Pass --env.*or --trace with --max-error"),
        ({"precision": "float16", "trace": TRACE}, "how much error this task bears.*--max-error"),
        ({"precision": "int4", "trace": TRACE}, "Unknown precision 'int4'"),
        ({"max_loss": 0.1}, "--max-loss is a limit for --precision"),
        ({"precision": "int8", "trace": TRACE, "max_loss": 0.1}, "needs --env"),
        ({"precision": "int8", "trace": TRACE, "max_error": 3}, "a share between 0 and 1"),
        ({"precision": "int8", "trace": TRACE, "max_error": float("nan")}, "a share between 0 and 1"),
        (
            {"precision": "int8", "env": "CartPole-v1", "to": ["savedmodel"]},
            "applies only to tflite, c, wasm",
        ),
    ],
)
def test_is_refused_with_its_fix(tmp_path, options, message):
    with pytest.raises(policyport.InputError, match=message):
        policyport.export(mlp(4, 2), tmp_path / "out", **{"to": ["tflite"]} | options)
    assert not (tmp_path / "out").exists()

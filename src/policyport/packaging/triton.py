"""A model in a Triton model repository, for the ONNX Runtime backend."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from policyport.bundle.reading import Bundle
from policyport.contract.findings import Finding, left_to_user, note
from policyport.contract.limits import IDLE_SECONDS, MAX_EPISODES
from policyport.contract.signature import Role, Signature, TensorSpec
from policyport.contract.trace import Arrays
from policyport.packaging.base import (
    Package,
    PackageOptions,
    read_policy,
    require_passed,
    stored_tolerance,
    write_file,
)
from policyport.packaging.folder import whole_folder
from policyport.packaging.row_status import status_spec, with_row_status
from policyport.runtime.batching import any_rows
from policyport.runtime.onnx import open_program
from policyport.runtime.policy import infinity_limits
from policyport.shell import command_line
from policyport.targets.base import TargetOptions
from policyport.targets.onnx import to_bytes
from policyport.templating import render
from policyport.verification.judge import Judge
from policyport.verification.replay import replay
from policyport.verification.report import Report

MAX_BATCH = 256
INSTANCES = 2  # Triton's default on a CPU, stated because its limit on episodes is for each instance

_TYPES = {"float32": "TYPE_FP32", "int32": "TYPE_INT32", "uint8": "TYPE_UINT8", "bool": "TYPE_BOOL"}


def write(bundle: Bundle, out: Path, options: PackageOptions) -> Package:
    policy, opset = read_policy(bundle), TargetOptions.of(bundle.manifest).opset
    signature, fixed_batch = policy.manifest.signature, policy.fixed_batch
    # Triton has no empty dims, and its states have no `reshape`.
    columns = [spec for spec in signature.having(Role.STATE) if not _dims(spec, fixed_batch)]
    with whole_folder(out / options.name) as folder:
        write_file(folder / "config.pbtxt", _config(options.name, signature, fixed_batch))
        model = with_row_status(policy, columns, infinity_limits(bundle).get("onnx"))
        write_file(folder / "1" / "model.onnx", to_bytes(model, opset, policy.manifest.metadata))
        _check(bundle, folder / "1", columns)
    command = command_line("tritonserver", f"--model-repository={out.absolute()}")
    findings = [note("run-server", f"Run: {command}"), *_for_clients(signature, fixed_batch)]
    if quote(options.name) != options.name:
        text = "Triton does not decode URLs, so its HTTP client will not find a model of this name."
        way_on = "Choose a --name of ASCII letters, digits, hyphens and underscores."
        findings.append(note("name-not-in-urls", text, way_on))
    return Package(options.name, out / options.name, findings)


def _check(bundle: Bundle, folder: Path, columns: Sequence[TensorSpec]) -> None:
    """Replay the trace. A row that the file refused would have no action, and so differ."""
    manifest, file = bundle.manifest, open_program(folder, "model")

    def step(inputs: Mapping[str, np.ndarray]) -> Arrays:
        outputs = file({**inputs, **{spec.name: inputs[spec.name][:, np.newaxis] for spec in columns}})
        return {x.name: outputs[x.name].reshape(-1, *x.shape) for x in manifest.signature.outputs}

    judge, runner = Judge(manifest, stored_tolerance(bundle)), any_rows(step, manifest.targets["onnx"].batch)
    require_passed(Report(judge.tolerance, replay(judge, "Triton's model", runner, bundle.trace())))


def _for_clients(signature: Signature, fixed_batch: int | None) -> list[Finding]:
    findings = []
    if signature.state_pairs:
        text = (
            "Triton keeps the state: give each episode a sequence_id, sequence_start at its first step and "
            f"sequence_end at its last. Without that it holds one of {MAX_EPISODES:,} places until it has "
            f"been idle for {IDLE_SECONDS // 60} minutes."
        )
        findings.append(note("sequences", text))
    if fixed_batch:
        text = f"Triton cannot batch this policy, so each request holds {fixed_batch} row(s)."
        findings.append(note("fixed-batch", text))
    elif signature.state_pairs:
        text = "Each request holds one row. Triton batches the steps of different episodes."
        findings.append(note("one-row", text))
    if noise := ", ".join(f"{spec.name} ({spec.noise})" for spec in signature.having(Role.NOISE)):
        findings.append(left_to_user("draw-noise", f"draw {noise} in each client"))
    text = (
        f"The output {status_spec(signature).name} is 0 for each row that was acted on. Otherwise the row "
        "has no action and its state is unchanged: 1 is NaN, 2 a value outside its space, 3 a mask that "
        "allows nothing, and 4 a result that is not finite."
    )
    return [*findings, note("row-status", text)]


def _config(name: str, signature: Signature, fixed_batch: int | None) -> str:
    return render(
        __package__,
        "config.pbtxt",
        name=name,
        signature=signature,
        status=status_spec(signature),
        fixed_batch=fixed_batch,
        max_batch=MAX_BATCH,
        max_episodes=MAX_EPISODES,
        idle_seconds=IDLE_SECONDS,
        instances=INSTANCES,
        types=_TYPES,
        dims=_dims,
        quoted=_quoted,
    )


def _dims(spec: TensorSpec, fixed_batch: int | None) -> list[int]:
    # Triton adds the batch axis itself, unless its length is fixed.
    return [fixed_batch, *spec.shape] if fixed_batch else list(spec.shape)


def _quoted(text: str) -> str:
    """Quote a string in protobuf's text format."""
    plain = [chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\{x:03o}" for x in text.encode()]
    return f'"{"".join(plain)}"'

"""The files in train/ that only an export from the original can write."""

import logging
from pathlib import Path

import onnx_ir as ir

from policyport.bundle.reading import read_weights, write_weights
from policyport.capture.assemble import Captured, TrainingGraph
from policyport.contract.findings import note
from policyport.contract.trace import Trace
from policyport.contract.training import CHECKS_FILE, TEMPLATE_FILE, TRAIN_FOLDER
from policyport.graph.tidy import first_outputs
from policyport.learn.checks import NUMERICAL, make_checks
from policyport.learn.network import Network
from policyport.learn.programs import TrainingPrograms, build_programs
from policyport.verification.verifier import Verifier

_log = logging.getLogger(__name__)


def start_training(captured: Captured, objective: str, folder: Path) -> TrainingPrograms:
    """Differentiate the captured policy, and write the weights that its training starts from."""
    _log.info("Differentiating the network")
    found = captured.training
    assert found is not None
    network = Network(
        found.graph, captured.manifest, found.parameters, found.heads, found.one_row_only, found.choices
    )
    programs = build_programs(
        network, objective, f"the autodiff of {found.library}" if found.autodiff else NUMERICAL
    )
    (folder / TRAIN_FOLDER).mkdir()
    write_weights(folder, programs.training.join(network.initial))
    if found.one_row_only and captured.fixed_batch is None:  # freeing the batch rearranged the parameters
        ir.save(first_outputs(found.graph, len(captured.manifest.signature.outputs)), folder / TEMPLATE_FILE)
    return programs


def record_gradients(
    found: TrainingGraph, programs: TrainingPrograms, verifier: Verifier, trace: Trace, folder: Path
) -> None:
    """Store the original's gradients on batches from `trace`, which the training step is checked against."""
    _log.info("Asking the original for its gradients")
    training = programs.training
    checks = make_checks(programs, verifier.manifest, read_weights(folder, training), trace, found.autodiff)
    checks.save(folder / CHECKS_FILE)
    text = (
        f"{TRAIN_FOLDER}/ trains {training.size:,} weights by {training.objective}. Its step was checked "
        f"against {training.checked_against}."
    )
    verifier.report.add(note("training-step", text), *found.findings)

"""Mistakes that no change of a log's numbers stands for: in resets, in a history, or in the normaliser."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from policyport.contract.errors import InputError
from policyport.contract.signature import Role, TensorSpec
from policyport.field.agreement import Referee
from policyport.field.disagreement import Disagreement
from policyport.field.findings import LogFinding
from policyport.graph.lower import lower
from policyport.graph.to_onnx import to_onnx
from policyport.graph.variants import find_normalizers, with_history_reversed, without_normalizers
from policyport.runtime.batching import any_rows
from policyport.runtime.onnx import open_model


def search_inside(case: Disagreement, model: ir.Model) -> Iterator[LogFinding]:
    yield from _never_reset(case)
    manifest = case.referee.player.manifest
    if (bare := without_normalizers(model)) and (
        mended := case.mended(case.log, _judging(case, bare, manifest.targets["onnx"].batch))
    ):
        name = find_normalizers(model)[0].input_name or manifest.signature.inputs[0].name
        yield case.explained(
            name, "missing normaliser", "The network gets its input with no normaliser", mended
        )
    for state, next_state in manifest.signature.state_pairs:
        with suppress(InputError):  # a graph that only the target onnx takes
            program = _is_history(state) and with_history_reversed(lower(model, 1), next_state.name)
            if program and (
                mended := case.mended(case.log, _judging(case, to_onnx(program, dynamic_batch=True)))
            ):
                text = "The network gets its history in the opposite order"
                yield case.explained(state.name, "history reversed", text, mended)


def _never_reset(case: Disagreement) -> Iterator[LogFinding]:
    log, player = case.log, case.referee.player
    states = player.manifest.signature.having(Role.STATE)
    if not (states and log.starts[1:].any()):
        return
    likeliest = next(filter(_is_history, states), states[0])
    trials = [(likeliest, "The state", replace(log, starts=log.starts & (np.arange(len(log)) == 0)), player)]
    trials += [(x, x.name, log, replace(player, kept=x.name)) for x in states if len(states) > 1]
    for state, subject, steps, playing in trials:
        if mended := case.mended(steps, replace(case.referee, player=playing)):
            cause = f"{'history' if _is_history(state) else 'state'} never reset"
            yield case.explained(state.name, cause, f"{subject} is not reset as an episode starts", mended)


def _is_history(state: TensorSpec) -> bool:
    name = "_".join(map(str, state.path))
    return name.startswith(("history", "frames")) and name != "history_filled"


def _judging(case: Disagreement, model: ir.Model, batch: int | None = None) -> Referee:
    runner = any_rows(open_model(ir.to_proto(model).SerializeToString()), batch)
    return replace(case.referee, player=replace(case.referee.player, runner=runner))

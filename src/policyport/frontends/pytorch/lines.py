"""Find the line of the user's own code that an error or a traced op comes from."""

import os
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from policyport.frontends.patches import Patch

_OURS = f"{Path(__file__).parents[2]}{os.sep}"
_INSTALLED = sysconfig.get_paths()["purelib"]
_EXPORTER = tuple(
    f"{Path(torch.__file__).parents[1] / x}{os.sep}" for x in ("torch", "onnxscript", "onnx_ir")
)
_NOT_THE_USERS = (_INSTALLED, sysconfig.get_paths()["stdlib"], "<frozen", "<eval_with_key", "<string>")


def users_line(error: BaseException) -> str:
    """Quote the innermost line of the traceback that is the user's own, or else an RL framework's."""
    frames = _users_frame(traceback.extract_tb(error.__traceback__))
    return f", at {frames[0].filename}:{frames[0].lineno}:\n    {frames[0].line}" if frames else ""


def _users_frame(stack: Sequence[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    frames = [frame for frame in stack if not frame.filename.startswith((_OURS, *_EXPORTER))]
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    return own[-1:] or [frame for frame in frames if frame.filename.startswith(_INSTALLED)][-1:]


def _frame_of_op(tracer: Any, stack: traceback.StackSummary) -> traceback.StackSummary:
    """Keep the user's line, from beneath the exporter. The lines above it only started the export."""
    start = max((at for at, frame in enumerate(stack) if frame.name == "to_program"), default=len(stack))
    return traceback.StackSummary.from_list(_users_frame(stack[start:]))


# By itself, PyTorch records only the lines of methods that are named `forward`.
USERS_LINES = Patch(torch.fx.proxy.TracerBase, "_filter_traceback_frames", _frame_of_op)

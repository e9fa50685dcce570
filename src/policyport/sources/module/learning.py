"""The heads of a plain or scripted module, for PyTorch to differentiate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from policyport.sources.bare_learning import Bare, Teach
from policyport.sources.learning import Offer
from policyport.sources.module.calling import Tensors
from policyport.sources.pipeline import Pipeline
from policyport.sources.pytorch import learning
from policyport.spec.spaces import leaves

Call = Callable[[Any, Tensors], Tensors]  # a module's outputs by path


def teach_module(
    pipeline: Pipeline, model: Any, inside: Any, original: Any, copy: Callable[[], Any], call: Call
) -> Teach:
    """`model` was traced, with a copy of `original` `inside`. `copy` gives another to differentiate."""

    def teach(bare: Bare) -> Offer:
        parameters = learning.parameters_in(pipeline, model, inside, original)
        return learning.offer(pipeline, bare.heads, parameters, copy(), _heads(pipeline, bare, call))

    return teach


def _heads(pipeline: Pipeline, bare: Bare, call: Call) -> learning.Forward:
    def row_by_row(module: Any, observation: Tensors) -> Tensors:
        count = len(next(iter(observation.values())))
        rows = [
            call(module, {path: x[at : at + 1] for path, x in observation.items()}) for at in range(count)
        ]
        return {path: torch.stack([row[path] for row in rows]) for path in rows[0]}

    one_row_only = pipeline.fixed_batch == 1

    def forward(module: Any, observation: Tensors, mask: None) -> learning.Heads:
        outputs = (row_by_row if one_row_only else call)(module, observation)
        if pipeline.options.head:  # which takes the action's one tensor, wherever that is
            (path,) = (path for path in outputs if path[: len(bare.root)] == bare.root)
            outputs = {bare.root: outputs[path]}
        heads = {
            head: outputs[(*bare.root, *head[1:])].float().reshape(-1, *like.shape)
            for head, like in bare.heads.items()
        }
        if pipeline.options.head == "tanh":
            return {("action",): learning.rescaled(heads["action",].tanh(), leaves(bare.space)[()])}
        return heads

    return forward

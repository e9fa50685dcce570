"""Hugging Face's Decision Transformer: a live model, or a folder from save_pretrained."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.decision_transformer import folder
from policyport.spec.errors import InputError
from policyport.spec.extras import require

NAME = "a Decision Transformer"
OPTIONS = ("weights", "task", "context", "return_scale")
TASKS = ("step", "reinforcement-learning", "feature-extraction")


def recognises(source: Any) -> bool:
    """Transformers' other models too, so that they are refused by name."""
    if isinstance(source, Path):
        return folder.is_pretrained(source)
    kind = type(getattr(source, "_orig_mod", source))  # beneath torch.compile
    return kind.__module__.startswith("transformers.") or any(
        base.__name__ == "DecisionTransformerModel" and base.__module__.startswith("transformers.")
        for base in kind.__mro__
    )


def describe(path: Path) -> dict[str, str]:
    config = folder.read_config(path)
    shown = ("state_dim", "act_dim", "hidden_size", "n_layer", "n_head", "max_ep_len", "transformers_version")
    return {key: str(config[key]) for key in shown if key in config}


def capture(source: Any, options: SourceOptions) -> Captured:
    task = options.task or "step"
    if task not in TASKS:
        raise InputError(f"Unknown task {task!r}. Choose from: {', '.join(TASKS)}.")
    if isinstance(source, Path):
        folder.read_config(source)  # refuses another architecture before the slow imports
    require("torch", "transformers")
    require("transformers", "transformers")
    from policyport.sources.decision_transformer.loading import load_model
    from policyport.sources.decision_transformer.sequences import capture_model
    from policyport.sources.decision_transformer.step import capture_step

    model = load_model(source, options)
    return capture_step(model, options) if task == "step" else capture_model(model, task, options)

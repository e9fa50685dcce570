"""Hugging Face's Decision Transformer: a live model, or a folder from save_pretrained."""

from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.extras import require
from policyport.sources.base import LoadedGraph, LoadedPolicy, Options, Source
from policyport.sources.decision_transformer import folder
from policyport.sources.decision_transformer.options import CONTEXT, RETURN_SCALE, TASKS

_SHOWN = ("state_dim", "act_dim", "hidden_size", "n_layer", "n_head", "max_ep_len", "transformers_version")


class DecisionTransformer(Source):
    name = "a Decision Transformer"
    takes = ("weights", "task")
    settings = (CONTEXT, RETURN_SCALE)

    def match(self, thing: Any) -> bool:
        # Transformers' other models match too, so that they are refused by name.
        if isinstance(thing, Path):
            return folder.is_pretrained(thing)
        kind = type(getattr(thing, "_orig_mod", thing))  # beneath torch.compile
        return kind.__module__.startswith("transformers.") or any(
            base.__name__ == "DecisionTransformerModel" and base.__module__.startswith("transformers.")
            for base in kind.__mro__
        )

    def describe(self, path: Path) -> dict[str, str]:
        config = folder.read_config(path)
        return {key: str(config[key]) for key in _SHOWN if key in config}

    def load(self, thing: Any, options: Options) -> LoadedPolicy | LoadedGraph:
        if options.task not in (None, *TASKS):
            raise InputError(f"Unknown task {options.task!r}. Choose from: {', '.join(TASKS)}.")
        if options.request.sample:
            raise InputError(f"--sample does not apply to {self.name}, which is deterministic. Leave it out.")
        if isinstance(thing, Path):
            folder.read_config(thing)  # refuses another architecture before the slow imports
        require("torch", "transformers")
        require("transformers", "transformers")
        from policyport.sources.decision_transformer.loading import load_model
        from policyport.sources.decision_transformer.sequences import describe_model
        from policyport.sources.decision_transformer.step import describe_step

        model = load_model(thing, options)
        if options.task in (None, "step"):
            return describe_step(model, options, is_live=not isinstance(thing, Path))
        return describe_model(model, options)

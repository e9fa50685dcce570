"""Any torch.nn.Module, or one of its methods."""

import inspect
from typing import Any

from policyport.contract.settings import FOR_BARE_NETWORKS, Setting, flag
from policyport.environments.classes import comes_from
from policyport.frontends.initial_memory import INITIAL_MEMORY
from policyport.sources.base import LoadedPolicy, Options, Source

IN_ORDER = Setting(
    "layers_in_order", "true", flag, "whether the module defines its layers in the order in which they act"
)
ONLY_TRAINING = Setting(
    "only_training", "true", flag, "whether only training uses the weights that the module has no place for"
)


class Module(Source):
    name = "a torch.nn.Module"
    takes = ("example", "example_state", "weights")
    settings = (*FOR_BARE_NETWORKS, IN_ORDER, ONLY_TRAINING, INITIAL_MEMORY)

    def match(self, thing: Any) -> bool:
        owner = thing.__self__ if inspect.ismethod(thing) else thing
        return comes_from(owner, "torch") and hasattr(owner, "named_modules")

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        from policyport.sources.module.policy import describe_module

        return describe_module(thing, options)

"""Any JAX function from an observation to an action, such as Brax's inference function."""

import sys
from typing import Any

from policyport.contract.settings import FOR_BARE_NETWORKS
from policyport.extras import require
from policyport.sources.base import LoadedPolicy, Options, Source


class JaxFunction(Source):
    name = "a JAX function"
    takes = ("example", "example_state")
    settings = FOR_BARE_NETWORKS

    def match(self, thing: Any) -> bool:
        return "jax" in sys.modules and callable(thing) and not isinstance(thing, type)

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        require("jax2onnx", "jax")
        from policyport.sources.jax_function.policy import describe_function

        return describe_function(thing, options)

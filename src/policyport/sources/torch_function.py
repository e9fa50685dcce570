"""A plain Python function of PyTorch's modules, which is told from one of JAX and then taken as a module."""

import sys
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.settings import FOR_BARE_NETWORKS
from policyport.frontends.holdings import holdings_of
from policyport.frontends.initial_memory import INITIAL_MEMORY
from policyport.sources.base import LoadedPolicy, Options, Source
from policyport.sources.jax_function import JaxFunction
from policyport.sources.module import Module

_OF_JAX = {"jax", "jaxlib", "flax", "haiku", "equinox", "brax"}


class TorchFunction(Source):
    name = "a function of PyTorch"
    takes = ("example", "example_state")
    settings = (*FOR_BARE_NETWORKS, INITIAL_MEMORY)

    def match(self, thing: Any) -> bool:
        if "torch" not in sys.modules or not callable(thing) or isinstance(thing, type):
            return False
        packages = holdings_of(thing).packages
        return "torch" in packages or not packages & {*_OF_JAX, "tensorflow", "keras"}

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        from policyport.frontends.pytorch.functions import Function

        packages = holdings_of(thing).packages
        is_plainly_pytorch = "torch" in packages and not packages & _OF_JAX
        if is_plainly_pytorch or not JaxFunction().match(thing):
            return Module().load(Function(thing), options)
        # It holds things of both libraries, or of neither, so only a call can tell.
        try:
            return JaxFunction().load(thing, options)
        except InputError as as_jax:
            lacks_a_method = isinstance(as_jax.__cause__, (AttributeError, TypeError))
            if "torch" not in packages and not lacks_a_method:  # it runs in JAX, and is refused as that
                raise
            try:
                return Module().load(Function(thing), options)
            except InputError:
                if "torch" in packages:
                    raise
                raise as_jax from as_jax.__cause__

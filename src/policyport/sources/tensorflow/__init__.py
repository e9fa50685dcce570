"""SavedModels, Keras models and TensorFlow functions."""

from pathlib import Path
from typing import Any

from policyport.contract.settings import FOR_BARE_NETWORKS
from policyport.extras import require
from policyport.runtime.silence import native_silence
from policyport.sources.base import LoadedPolicy, Options, Source
from policyport.sources.tensorflow import files


class TensorFlow(Source):
    name = "a TensorFlow model"
    takes = ("example",)
    settings = FOR_BARE_NETWORKS

    def match(self, thing: Any) -> bool:
        return files.is_tensorflows(thing)

    def describe(self, path: Path) -> dict[str, str]:
        files.refuse_unusable(path)
        saved = files.read_saved_model(path)
        return files.facts(saved, "a SavedModel", saved.signatures) if saved else {"holds": "a Keras model"}

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        files.refuse_unusable(thing)
        with native_silence():
            require("tensorflow", "tf")
            from policyport.sources.tensorflow import policy

            if saved := files.read_saved_model(thing):
                return policy.describe_saved_model(saved, options)
            model = files.load_keras(thing, options.trust) if isinstance(thing, Path) else thing
            return policy.describe_model(model, options)

"""MODEL FEEDS RESULTS: calls a .tflite file's signature in whichever LiteRT is installed."""

import json
import sys
from importlib.metadata import version

import numpy as np
from ai_edge_litert.interpreter import Interpreter

model, feeds, results = sys.argv[1:]
np.savez(results, **Interpreter(model).get_signature_runner("serving_default")(**np.load(feeds)))
print(json.dumps({"version": version("ai-edge-litert")}))

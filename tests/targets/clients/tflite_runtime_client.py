"""MODEL FEEDS RESULTS: calls a .tflite file's signature in the old tflite-runtime package."""

import json
import sys

import numpy as np
import tflite_runtime
from tflite_runtime.interpreter import Interpreter

model, feeds, results = sys.argv[1:]
np.savez(results, **Interpreter(model).get_signature_runner("serving_default")(**np.load(feeds)))
print(json.dumps({"version": tflite_runtime.__version__}))

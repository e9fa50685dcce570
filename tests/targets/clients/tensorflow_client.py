"""MODEL FEEDS RESULTS: calls a SavedModel's signature as TensorFlow's manual does."""

import json
import sys

import numpy as np
import tensorflow as tf

model, feeds, results = sys.argv[1:]
serve = tf.saved_model.load(model).signatures["serving_default"]
outputs = serve(**{name: tf.constant(array) for name, array in np.load(feeds).items()})
np.savez(results, **{name: tensor.numpy() for name, tensor in outputs.items()})
print(json.dumps({"version": tf.__version__}))

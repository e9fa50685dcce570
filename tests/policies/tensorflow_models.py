"""Keras models, SavedModels, and a policy folder laid out as TF-Agents' PolicySaver does."""

import collections

import numpy as np

from tests.policies import Subject, policy

TimeStep = collections.namedtuple("TimeStep", "step_type reward discount observation")
PolicyStep = collections.namedtuple("PolicyStep", "action state info")


def seeded_keras():
    import keras

    keras.utils.set_random_seed(0)
    return keras


def keras_mlp(inputs=4, outputs=2):
    keras = seeded_keras()
    hidden = keras.layers.Dense(16, "relu", bias_initializer="random_normal")
    return keras.Sequential([keras.Input((inputs,)), hidden, keras.layers.Dense(outputs)])


def each_step(act):
    import tensorflow as tf

    return lambda steps: [act(tf.nest.map_structure(lambda x: np.asarray(x)[None], x["obs"])) for x in steps]


def variables(*shapes):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    return [
        tf.Variable(rng.standard_normal(shape).astype("f4"), name=f"w{i}") for i, shape in enumerate(shapes)
    ]


def save_function(folder, function, specs, weights=()):
    import tensorflow as tf

    module = tf.Module()
    module.weights = list(weights)
    signature = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(module, str(folder), signatures=signature)
    return folder


def save_like_policy_saver(folder, act, observation, action, state=(), weights=(), rows=None):
    """`act` takes a TimeStep and a tuple of states, and gives the action and the next such tuple."""
    import tensorflow as tf
    from tensorflow.python.saved_model import nested_structure_coder

    def flat(step_type, reward, discount, observation, *state):
        chosen, state = act(TimeStep(step_type, reward, discount, observation), state)
        return {"action": chosen, **{f"state/{i}": x for i, x in enumerate(state)}}

    def initial(batch_size):
        return {str(i): tf.zeros((batch_size, *spec.shape)) for i, spec in enumerate(state)}

    step = TimeStep(tf.TensorSpec((), tf.int32), tf.TensorSpec(()), tf.TensorSpec(()), observation)
    named = {f"0/{key}": x for key, x in step._asdict().items()} | {f"1/{i}": x for i, x in enumerate(state)}
    inputs = [tf.TensorSpec((rows, *spec.shape), spec.dtype, name) for name, spec in named.items()]
    signatures = {
        "action": tf.function(flat, input_signature=inputs, autograph=False),
        "get_initial_state": tf.function(
            initial, input_signature=[tf.TensorSpec((), tf.int32, "batch_size")]
        ),
    }
    module = tf.Module()
    module.weights = list(weights)
    tf.saved_model.save(module, str(folder), signatures=signatures)
    specs = {"collect_data_spec": step._asdict() | {"action": action}, "policy_state_spec": tuple(state)}
    (folder / "policy_specs.pbtxt").write_text(str(nested_structure_coder.encode_structure(specs)))
    return folder


def bounded(shape, dtype, low, high):
    from tensorflow.python.framework.tensor_spec import BoundedTensorSpec

    return BoundedTensorSpec(shape, dtype, low, high)


def exploring_recurrent_policy(folder):
    """The folder, and its greedy step as a TensorFlow function."""
    import tensorflow as tf

    weights = entry, loop, head = variables((4, 6), (6, 6), (6, 3))

    def greedy(step, state):
        kept = tf.where(tf.equal(step.step_type, 0)[:, None], tf.zeros_like(state[0]), state[0])
        memory = tf.tanh(step.observation @ entry + 0.2 * kept @ loop)
        return tf.argmax(memory @ head, axis=-1) + 1, (memory,)

    def act(step, state):
        best, state = tf.function(greedy)(step, state)
        keeps = tf.random.uniform(tf.shape(best), name="epsilon_rng") >= 0.7
        return tf.compat.v1.where(keeps, best, tf.random.uniform(tf.shape(best), 1, 4, tf.int64)), state

    specs = tf.TensorSpec((4,)), bounded((), tf.int64, 1, 3), [tf.TensorSpec((6,))]
    return save_like_policy_saver(folder / "policy", act, *specs, weights), greedy


@policy("tf-policy-folder")
def _(folder):
    source, greedy = exploring_recurrent_policy(folder)

    def episode(steps):
        state = (np.ones((1, 6), "f4"),)  # which the first step must ignore
        for index, step in enumerate(steps):
            action, state = greedy(TimeStep(np.array([min(index, 1)]), 0, 1, step["obs"][None]), state)
            yield action[0].numpy()

    return Subject(source, {"outputs": ["q_values"]}, episode)


@policy("tf-policy-folder-sampling")
def _(folder):
    return Subject(exploring_recurrent_policy(folder)[0], {"sample": True})


@policy("keras-file-argmax")
def _(folder):
    model = keras_mlp()
    model.save(folder / "q.keras")
    options = {"head": "argmax", "outputs": ["q_values"]}
    return Subject(folder / "q.keras", options, each_step(lambda obs: model(obs)[0].numpy().argmax()))


@policy("keras-image-and-history")
def _(folder):
    keras = seeded_keras()
    layers = keras.layers
    inputs = {
        "camera": keras.Input((10, 8, 3), dtype="uint8", name="camera"),
        "history": keras.Input((3, 5), name="history"),
    }
    seen = layers.Conv2D(4, 3, 2, "same", activation="elu")(layers.Rescaling(1 / 255)(inputs["camera"]))
    seen = layers.Flatten()(layers.MaxPool2D()(layers.BatchNormalization()(seen)))
    recalled = layers.GRU(4)(layers.LSTM(6, return_sequences=True)(inputs["history"]))
    joined = layers.Dropout(0.5)(layers.LayerNormalization()(layers.Concatenate()([seen, recalled])))
    model = keras.Model(inputs, layers.Dense(2, "tanh")(layers.Dense(8, "gelu")(joined)))
    return Subject(model, {}, each_step(lambda obs: model(obs)[0].numpy()))


@policy("savedmodel-with-state")
def _(folder):
    import tensorflow as tf

    weights = entry, head = variables((3, 5), (5, 2))

    def step(x, h_in):
        h = 0.5 * h_in + tf.nn.swish(x @ entry)
        return {"action": tf.tanh(0.1 * h @ head), "h_out": h}

    def episode(steps):
        result = {"h_out": np.zeros((1, 5), "f4")}
        for given in steps:
            result = step(given["obs"][None], result["h_out"])
            yield result["action"][0].numpy()

    specs = [tf.TensorSpec((None, 3), name="x"), tf.TensorSpec((None, 5), name="h_in")]
    return Subject(save_function(folder / "model", step, specs, weights), {}, episode)

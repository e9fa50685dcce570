"""SavedModels, Keras models and policy folders that plain TensorFlow builds, and their bad inputs."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import policyport
from tests.policies.tensorflow_models import (
    bounded,
    keras_mlp,
    save_function,
    save_like_policy_saver,
    variables,
)
from tests.support import AVAILABLE, manifest_of, names_of

pytestmark = pytest.mark.xdist_group("tensorflow")

VECTOR = [tf.TensorSpec((None, 4), name="x")]
ROWS = np.random.default_rng(1).standard_normal((5, 4)).astype("f4")


def actions(bundle, rows=ROWS):
    return policyport.load(bundle).predict(rows)[0]


def refused(message, source, out, **options):
    with pytest.raises(policyport.InputError, match=message):
        policyport.export(source, out / "out", **options)


@pytest.fixture(scope="module")
def q_policy(tmp_path_factory):
    weights = hidden, head = variables((4, 8), (8, 2))

    def q_values(x):
        return tf.nn.relu(x @ hidden) @ head

    def act(step, state):
        return tf.argmax(q_values(step.observation), axis=1), state

    specs = tf.TensorSpec((4,)), bounded((), tf.int64, 0, 1)
    folder = save_like_policy_saver(tmp_path_factory.mktemp("q") / "policy", act, *specs, weights=weights)
    return folder, q_values, weights


@pytest.mark.parametrize("name", ["model.h5", "unzipped", "exported", "exported/saved_model.pb"])
def test_keras_on_disk(name, tmp_path):
    model = keras_mlp()
    if name.startswith("exported"):
        model.export(tmp_path / "exported", verbose=False)
    else:
        model.save(tmp_path / name, **({"zipped": False} if name == "unzipped" else {}))
    policyport.export(tmp_path / name, tmp_path / "out")
    assert (names_of(tmp_path / "out", "inputs"), names_of(tmp_path / "out", "outputs")) == (
        ["obs"],
        ["action"],
    )
    np.testing.assert_allclose(actions(tmp_path / "out"), model(ROWS), atol=1e-6)


def test_a_subclassed_model_takes_its_shape_from_the_environment(tmp_path):
    class Actor(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = keras_mlp(3, 2)

        def call(self, obs):
            both = self.body(obs)
            return {"value": both[:, 1], "action": both[:, :1]}

    actor = Actor()
    refused("Pass --obs-shape or --env", actor, tmp_path)
    policyport.export(actor, tmp_path / "out", env="Pendulum-v1", head="tanh", episodes=1)
    assert names_of(tmp_path / "out", "outputs") == ["action", "value"]
    expected = 2 * np.tanh(actor(ROWS[:, :3])["action"])
    np.testing.assert_allclose(actions(tmp_path / "out", ROWS[:, :3]), expected, atol=1e-6)


def test_a_function_with_a_loop_a_branch_and_nested_ends(tmp_path):
    (weight,) = variables((4, 4))

    @tf.function
    def act(obs):
        x = obs["pair"][0]
        for _ in tf.range(3):
            x = tf.tanh(x @ weight)
        x = x + 1 if tf.reduce_sum(weight) > 100 else x - 1
        return x, {"far": tf.cast(obs["pair"][1] > 0, tf.int32)}

    example = {"pair": ([0.0] * 4, np.float32(0))}
    policyport.export(act, tmp_path, to=AVAILABLE, example=example, settings={"action": "all"})
    given = {"pair": (ROWS, ROWS[:, 0])}
    (x, flags), (expected, expected_flags) = actions(tmp_path, given), act(given)
    np.testing.assert_allclose(x, expected, atol=1e-5)
    np.testing.assert_array_equal(flags["far"], expected_flags["far"])


def test_a_saved_model_that_samples(tmp_path):
    weights = (weight,) = variables((4, 3))

    def act(x):
        out = x @ weight
        return {
            "gear": tf.random.categorical(out, 1)[:, 0],
            "torque": out + tf.random.normal(tf.shape(out), 0.0, [0.1, 1.0, 2.0]),
            "valve": tf.cast(tf.random.uniform(tf.shape(out)) < tf.sigmoid(out), tf.int32),
        }

    folder, mean = save_function(tmp_path / "model", act, VECTOR, weights), ROWS @ weight.numpy()
    policyport.export(folder, tmp_path / "greedy")
    greedy = actions(tmp_path / "greedy")
    np.testing.assert_array_equal(greedy["gear"], mean.argmax(axis=1))
    np.testing.assert_allclose(greedy["torque"], mean, atol=1e-5)
    np.testing.assert_array_equal(greedy["valve"], mean > 0)
    policyport.export(folder, tmp_path / "sampling", sample=True)
    draws = policyport.load(tmp_path / "sampling", seed=0).predict(np.zeros((4000, 4), "f4"))[0]
    np.testing.assert_allclose(draws["torque"].std(axis=0), [0.1, 1, 2], rtol=0.05)


def test_ops_that_tf2onnx_lacks(tmp_path):
    def act(x):
        math, size = tf.math, tf.abs(x)
        parts = [math.log1p(size), math.expm1(-size), math.reciprocal(1 + size), math.erfc(x)]
        return tf.concat([*parts, math.xlogy(tf.nn.relu(x), tf.nn.relu(x))], axis=1)

    policyport.export(save_function(tmp_path / "model", act, VECTOR), tmp_path / "out", to=AVAILABLE)
    np.testing.assert_allclose(actions(tmp_path / "out"), act(ROWS), atol=1e-6)


def test_a_mask_of_minus_infinity_stays_a_number(tmp_path):
    def act(x):
        return tf.nn.softmax(tf.where(x >= tf.reduce_mean(x, 1, keepdims=True) - 0.5, x, -np.inf))

    policyport.export(save_function(tmp_path / "model", act, VECTOR), tmp_path / "out")
    np.testing.assert_allclose(actions(tmp_path / "out"), act(ROWS), atol=1e-6)


def test_a_graph_that_is_tied_to_its_batch_size(tmp_path):
    def act(x):
        return tf.stack([tf.tanh(row) for row in tf.unstack(x)])

    folder = save_function(tmp_path / "model", act, [tf.TensorSpec((2, 4), name="x")])
    policyport.export(folder, tmp_path / "out", to=AVAILABLE)
    np.testing.assert_allclose(actions(tmp_path / "out"), np.tanh(ROWS), atol=1e-6)


def test_rows_that_affect_each_other_fail_verification(tmp_path):
    folder = save_function(tmp_path / "model", lambda x: x - 0.5 * tf.reduce_mean(x, axis=0), VECTOR)
    with pytest.raises(policyport.VerificationError):
        policyport.export(folder, tmp_path / "out")


def test_the_reference_does_not_go_through_capture(q_policy, tmp_path, monkeypatch):
    from policyport.frontends.tensorflow.saved_model import SavedModel

    read = SavedModel.variable
    monkeypatch.setattr(SavedModel, "variable", lambda saved, name: read(saved, name)[::-1].copy())
    with pytest.raises(policyport.VerificationError):
        policyport.export(q_policy[0], tmp_path)


def test_scores_that_did_not_decide_the_action_excuse_nothing(q_policy, tmp_path, monkeypatch):
    """Were capture to take the exploring branch, its scores would all be tied."""
    from policyport.frontends.tensorflow import draws

    folder = exploring(tmp_path, q_policy, lambda u, best, other: tf.where(u > 0.5, best, other))
    monkeypatch.setitem(draws._TESTS, "Greater", "Less")
    with pytest.raises(policyport.VerificationError):
        policyport.export(folder, tmp_path / "out")


def exploring(folder, q_policy, choose):
    _, q_values, weights = q_policy

    def act(step, state):
        q = q_values(step.observation)
        other = tf.random.categorical(tf.where(q < np.inf, 0.0, -1e30), 1)[:, 0]
        return choose(tf.random.uniform(tf.shape(other), name="epsilon_rng"), tf.argmax(q, 1), other), state

    specs = tf.TensorSpec((4,)), bounded((), tf.int64, 0, 1)
    return save_like_policy_saver(folder / "policy", act, *specs, weights=weights)


@pytest.mark.parametrize(
    "choose",
    [
        lambda u, best, other: tf.where(u > 1.0, best, other),  # as in tf-agents 0.5, with an epsilon of 1
        lambda u, best, other: tf.where(u < 0.8, other, best),
    ],
)
def test_other_ways_to_write_epsilon_greedy(q_policy, choose, tmp_path):
    policyport.export(exploring(tmp_path, q_policy, choose), tmp_path / "out")
    np.testing.assert_array_equal(actions(tmp_path / "out"), np.argmax(q_policy[1](ROWS), axis=1))


def test_draws_keep_to_the_environments_bounds_where_the_specs_have_none(tmp_path):
    def act(step, state):
        mean = step.observation[:, :1]
        return mean + 3 * tf.random.normal(tf.shape(mean)), state

    folder = save_like_policy_saver(tmp_path / "policy", act, tf.TensorSpec((3,)), tf.TensorSpec((1,)))
    policyport.export(folder, tmp_path / "out", env="Pendulum-v1", episodes=1, sample=True)
    draws = actions(tmp_path / "out", np.zeros((200, 3), "f4"))
    assert (draws.min(), draws.max()) == (-2, 2)


def test_the_command_is_quiet(q_policy, cli, tmp_path):
    done = cli("export", q_policy[0], "-o", tmp_path, "--env", "CartPole-v1", "--episodes", "1", "--json")
    assert done.returncode == 0
    assert all(line.endswith("...") for line in done.stderr.splitlines())  # only our own progress
    assert manifest_of(tmp_path)["source"]["framework"] == "tf-agents"


def test_inspect_describes_a_policy_folder(q_policy):
    from policyport import inspect

    facts = inspect(str(q_policy[0]))
    assert facts["holds"] == "a TF-Agents policy"
    assert "0/observation float32 (None, 4)" in facts["action takes"]


DAMAGE = {
    "missing its variables.*variables.index": lambda folder: shutil.rmtree(folder / "variables"),
    "missing its variables.*variables.data": lambda folder: next(folder.glob("variables/*.data-*")).unlink(),
    "variables in .* are damaged": lambda folder: next(folder.glob("variables/*.data-*")).write_bytes(b"abc"),
    "Git LFS pointer": lambda folder: (folder / "variables/variables.index").write_text(
        "version https://git-lfs"
    ),
    "saved_model.pb is truncated": lambda folder: (folder / "saved_model.pb").write_bytes(b"\x12\xff\x01abc"),
    "missing saved_model.pb": lambda folder: (folder / "saved_model.pb").unlink(),
    "policy_specs.pbtxt is damaged": lambda folder: (folder / "policy_specs.pbtxt").write_text(
        "dict_value {"
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_policy_folder(q_policy, message, tmp_path):
    folder = shutil.copytree(q_policy[0], tmp_path / "policy")
    DAMAGE[message](folder)
    refused(message, folder, tmp_path)


def test_a_policy_folder_in_another_form(q_policy, tmp_path):
    refused("Unzip it", shutil.make_archive(tmp_path / "policy", "zip", q_policy[0]), tmp_path)
    refused("Pass the path of its folder", tf.saved_model.load(q_policy[0]), tmp_path)


def test_the_older_name_of_the_specs_file(q_policy, tmp_path):
    folder = shutil.copytree(q_policy[0], tmp_path / "policy")
    (folder / "policy_specs.pbtxt").rename(folder / "collect_data_spec.pbtxt")
    policyport.export(folder, tmp_path / "out")
    np.testing.assert_array_equal(actions(tmp_path / "out"), np.argmax(q_policy[1](ROWS), axis=1))


@pytest.mark.parametrize("name", ["", "ckpt-1.index", "checkpoint"])
def test_a_training_checkpoint(name, tmp_path):
    tf.train.Checkpoint(weights=variables((2, 2))).save(str(tmp_path / "train" / "ckpt"))
    refused("is a training checkpoint.*PolicySaver", tmp_path / "train" / name, tmp_path)


EFFECTS = {
    "reads or writes files.*WriteFile": lambda file, x: tf.io.write_file(file, "written"),
    "reads or writes files.*ReadFile": lambda file, x: tf.io.read_file(file),
    "reads or writes files.*PrintV2": lambda file, x: tf.print(x, output_stream=f"file://{file}"),
    "reads or writes files.*SaveV2": lambda file, x: tf.raw_ops.SaveV2(
        prefix=file, tensor_names=["x"], shape_and_slices=[""], tensors=[x]
    ),
    "calls Python.*EagerPyFunc": lambda file, x: tf.py_function(lambda: 0.0, [], tf.float32),
    "has effects.*Timestamp": lambda file, x: tf.timestamp(),
}


@pytest.mark.parametrize("message", EFFECTS)
@pytest.mark.parametrize("kind", ["policy", "model", "live"])
def test_effects_deep_in_the_function_library_are_refused_before_anything_runs(kind, message, tmp_path):
    @tf.function(autograph=False)
    def inner(x):
        def effect():
            EFFECTS[message](str(tmp_path / "touched"), x)
            return x

        return tf.cond(tf.size(x) > 0, effect, lambda: x)

    folder, spec = tmp_path / "saved", tf.TensorSpec((4,))
    build = {
        "policy": lambda: save_like_policy_saver(
            folder, lambda step, _: (inner(step.observation), ()), spec, spec
        ),
        "model": lambda: save_function(folder, lambda x: inner(x), VECTOR),
        "live": lambda: inner,
    }
    refused(message, build[kind](), tmp_path, obs_shape=(4,))
    assert not list(tmp_path.glob("touched*"))


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_lambda_layer_needs_trust(name, tmp_path):
    doubling = keras.layers.Lambda(lambda x: 2 * x, output_shape=(4,))
    keras.Sequential([keras.Input((4,)), doubling]).save(tmp_path / name)
    refused("run code from the file: Lambda. Pass --trust", tmp_path / name, tmp_path)
    policyport.export(tmp_path / name, tmp_path / "out", trust=True)
    np.testing.assert_array_equal(actions(tmp_path / "out"), 2 * ROWS)


def test_keras_mistakes(tmp_path):
    model = keras_mlp()
    model.save_weights(tmp_path / "model.weights.h5")
    refused("holds only weights", tmp_path / "model.weights.h5", tmp_path)
    refused(r"takes \(None, 4\).*Box.*\(5,\)", model, tmp_path, example=np.zeros(5))
    stateful = keras.Sequential([keras.Input((1, 4), batch_size=1), keras.layers.GRU(2, stateful=True)])
    refused("keeps memory in variables", stateful, tmp_path)
    assert not stateful.layers[0].states[0].numpy().any()


@pytest.mark.parametrize(
    ("message", "act"),
    [
        ("no form in ONNX: Lgamma", lambda x: tf.math.lgamma(x)),
        ("size that depends on the observation", lambda x: tf.boolean_mask(x, x[:, 0] > 0)),
        ("needs the batch axis first", lambda x: tf.reduce_sum(x)),
        ("has no greedy action", lambda x: tf.nn.dropout(x, 0.5)),
        ("has no greedy action", lambda x: x + tf.random.gamma(tf.shape(x), 2.0)),
        ("not a dense tensor of numbers", lambda x: tf.strings.as_string(x)),
    ],
)
def test_graphs_that_cannot_be_exported(message, act, tmp_path):
    refused(message, save_function(tmp_path / "model", act, VECTOR), tmp_path)


def test_a_saved_model_must_say_what_acts(tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path / "none"))
    refused("has no signature", tmp_path / "none", tmp_path)
    double = tf.function(lambda x: 2 * x, input_signature=VECTOR)
    tf.saved_model.save(tf.Module(), str(tmp_path / "two"), signatures={"a": double, "b": double})
    refused("has the signatures a, b", tmp_path / "two", tmp_path)

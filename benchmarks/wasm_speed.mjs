// The half of wasm_speed.py that runs in the browser.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import * as litert from "./node_modules/@litertjs/core/dist/index.js";

const BURST_MS = 3;
const WARM_UP_MS = 500; // until the browser has optimised the code
const ARRAYS = { float32: Float32Array, uint8: Uint8Array, int32: Int32Array };

const zeros = ({ dtype, shape }) => new ARRAYS[dtype](shape.reduce((a, b) => a * b, 1));
const dims = ({ shape }) => [1, ...shape];

// Each contender makes a function from an observation to its action, which carries the state.
const CONTENDERS = {
  async policyport({ folder }) {
    const policy = await (await import(`./${folder}/wasm/policy.mjs`)).load();
    return (obs) => policy.act(obs);
  },

  async "onnxruntime-web"({ folder, observation, state }) {
    const session = await ort.InferenceSession.create(`${folder}/policy.onnx`, { executionProviders: ["wasm"] });
    const tensor = (spec) => [spec.name, new ort.Tensor(zeros(spec), dims(spec))];
    const inputs = Object.fromEntries([observation, ...state].map(tensor));
    return async (obs) => {
      inputs[observation.name].data.set(obs);
      const outputs = await session.run(inputs);
      for (const { name } of state) inputs[name] = outputs[`next_${name}`];
      return outputs.action.data;
    };
  },

  async "LiteRT.js"({ folder, observation, state }) {
    const options = { accelerator: "wasm", cpuOptions: { numThreads: 1 } };
    const signature = (await litert.loadAndCompile(`${folder}/policy.tflite`, options)).signatures.serving_default;
    const inputs = Object.fromEntries(state.map((spec) => [spec.name, new litert.Tensor(zeros(spec), dims(spec))]));
    const shape = dims(observation);
    return async (obs) => {
      inputs[observation.name] = new litert.Tensor(obs, shape);
      const outputs = await signature.run(inputs);
      const action = outputs.action.toTypedArray();
      for (const name in inputs) inputs[name].delete();
      for (const { name } of state) inputs[name] = outputs[`next_${name}`];
      outputs.action.delete();
      return action;
    };
  },
};

/** Microseconds per step. Only a contender that returns a promise is awaited. */
async function burst(act, observations, count) {
  const start = performance.now();
  for (let i = 0; i < count; i++) {
    const action = act(observations[i % observations.length]);
    if (action instanceof Promise) await action;
  }
  return (1000 * (performance.now() - start)) / count;
}

async function race(subject, rounds) {
  const observations = subject.observations.map((values) => ARRAYS[subject.observation.dtype].from(values));
  const entries = [];
  for (const [name, make] of Object.entries(CONTENDERS)) {
    const act = await make(subject);
    const actions = [];
    for (const obs of observations) {
      const action = await act(obs);
      actions.push(typeof action === "number" ? [action] : [...action]);
    }
    let count = 2;
    for (const end = performance.now() + WARM_UP_MS; performance.now() < end; ) {
      if (count * (await burst(act, observations, count)) < 1000 * BURST_MS) count *= 2;
    }
    entries.push({ name, act, count, actions, us: Infinity });
  }
  for (let round = 0; round < rounds; round++) {
    for (const entry of entries) {
      await burst(entry.act, observations, entry.count); // brings its weights back into the caches
      entry.us = Math.min(entry.us, await burst(entry.act, observations, entry.count));
    }
  }
  return Object.fromEntries(entries.map(({ name, actions, us }) => [name, { actions, us }]));
}

export default async function main() {
  const { subjects, rounds } = await (await fetch("plan.json")).json();
  ort.env.wasm.numThreads = 1;
  await litert.loadLiteRt("node_modules/@litertjs/core/wasm/");
  const results = [];
  for (const subject of subjects) results.push(await race(subject, rounds));
  return results;
}

// @ts-self-types="./policy.d.mts"
// Runs a policy that policyport exported, in a browser, Node, Deno or Bun.
// What is particular to the policy comes from the manifest that policy.wasm carries.

const FORMAT_VERSION = {{ format_version }};
const PAGE_BYTES = 65536;
const [OUTSIDE_SPACE, NO_ACTION] = [2, 5]; // statuses of the module's step
const TYPES = {
  float32: { View: Float32Array },
  int32: { View: Int32Array, least: -(2 ** 31), most: 2 ** 31 - 1 },
  uint8: { View: Uint8Array, least: 0, most: 255 },
  bool: { View: Uint8Array, least: 0, most: 1 },
};
const HOW_TO_PASS = {
  action_mask: "Pass { actionMask }, with true for each action that is allowed.",
  reward: "Pass { reward }, the reward of the previous step.",
  target_return: "Pass { targetReturn }, the return to aim for, to reset().",
};
const LEFT_BEHIND =
  "If a bundler left policy.wasm behind, as esbuild and Bun do, copy it beside the bundled script. " +
  "Or pass { wasm }: its address, its bytes, a Response or a compiled module.";
const STEP_OPTIONS = ["actionMask", "reward", "deterministic"];

export class InputError extends Error {
  name = "InputError";
}

export async function load(options = {}) {
  const { wasm = new URL("policy.wasm", import.meta.url), seed } = checkOptions(options, ["wasm", "seed"]);
  const module = await compile(await wasm);
  const [section] = WebAssembly.Module.customSections(module, "policyport");
  const manifest = section && JSON.parse(new TextDecoder().decode(section));
  if (!(manifest?.format_version <= FORMAT_VERSION)) {
    throw new InputError("The module has no manifest that policy.mjs can read. Use both files as they were exported.");
  }
  const { exports } = await WebAssembly.instantiate(module);
  return new Policy(manifest, exports, seed == null ? Math.random : seededRandom(seed));
}

async function compile(source) {
  if (source instanceof WebAssembly.Module) return source;
  const isAddress = typeof source === "string" || source.href;
  const found = isAddress ? await download(source) : source;
  const bytes = found.ok ? await found.arrayBuffer() : found;
  // A development server answers any address with its index page.
  if (found.ok === false || !startsLikeWasm(bytes)) {
    const answer = found.ok === false ? `answered ${found.status}` : "is no WebAssembly module";
    throw new InputError(`${isAddress ? source : source.url || "The option wasm"} ${answer}. ${LEFT_BEHIND}`);
  }
  return WebAssembly.compile(bytes);
}

function startsLikeWasm(bytes) {
  const view = ArrayBuffer.isView(bytes) ? new Uint8Array(bytes.buffer, bytes.byteOffset) : new Uint8Array(bytes);
  return String.fromCharCode(...view.subarray(0, 4)) === "\0asm";
}

async function download(address) {
  const isLocal = globalThis.process?.versions?.node && !/^(https?|data|blob):/.test(address);
  const files = "node:fs/promises"; // not a literal, which a bundler would look for
  try {
    if (!isLocal) return await fetch(address);
    const { readFile } = await import(/* webpackIgnore: true */ /* @vite-ignore */ files);
    return await readFile(/^file:/.test(address) ? new URL(address) : address);
  } catch (cause) {
    throw new InputError(`${address} cannot be read (${cause.message}). ${LEFT_BEHIND}`, { cause });
  }
}

class Policy {
  #run;
  #random;
  #observation;
  #constants;
  #mask;
  #reward;
  #target;
  #noise;
  #state;
  #action;
  #extras;
  #targetReturn;
  #isFirstStep = true;

  constructor(manifest, exports, random) {
    const { inputs, outputs } = manifest.signature;
    const sides = [
      inputs.filter((spec) => spec.role !== "state"),
      inputs.filter((spec) => spec.role === "state"),
      outputs.filter((spec) => spec.role !== "next_state"),
    ];
    const { addresses, tensors } = allocate(exports.memory, sides);
    const having = (role) => tensors.filter((tensor) => tensor.role === role);
    const parts = [...walk(manifest.observation_space)];
    const leaves = parts.filter(({ space }) => space.type !== "Constant");

    this.manifest = manifest;
    this.#run = exports.step.bind(null, ...addresses, 1);
    this.#random = random;
    this.#observation = having("observation");
    this.#observation.forEach((tensor, index) => tensor.setSpace(leaves[index].space));
    this.#constants = parts.filter(({ space }) => space.type === "Constant");
    [this.#mask] = having("action_mask");
    [this.#reward] = having("reward");
    [this.#target] = having("target_return");
    this.#noise = having("noise");
    this.#state = having("state");
    this.#action = reader(manifest.action_space, having("action").values());
    this.#extras = having("extra");
  }

  reset(options = {}) {
    const { targetReturn } = checkOptions(options, ["targetReturn"]);
    for (const tensor of this.#state) tensor.view.fill(0);
    this.#isFirstStep = true;
    this.#targetReturn = targetReturn ?? this.#targetReturn;
  }

  act(obs, options = {}) {
    const { actionMask, reward, deterministic } = checkOptions(options, STEP_OPTIONS);
    for (const tensor of this.#observation) tensor.write(partOf(obs, tensor));
    for (const { path, space } of this.#constants) checkConstant(obs, path, space.value);
    if (!this.#mask && actionMask != null) {
      throw new InputError(
        "This policy has no action_mask input, so the mask would be ignored. " +
          "Leave it out; a mask that is part of the observation stays there.",
      );
    }
    this.#mask?.write(required(this.#mask, actionMask));
    this.#reward?.write(required(this.#reward, reward ?? (this.#isFirstStep ? 0 : null)));
    this.#target?.write(required(this.#target, this.#targetReturn));

    for (const tensor of this.#noise) {
      if (deterministic) tensor.view.fill(tensor.neutral);
      else drawNoise(tensor, this.#random);
    }
    // Every input has passed, so only what is computed from them can be refused. The module then leaves the state as it was.
    const status = this.#run();
    if (status === OUTSIDE_SPACE) throw new InputError("An input holds an index outside its space.");
    if (status === NO_ACTION) {
      throw new InputError("The policy has no action for these inputs: a loop reached its limit, or an index chose no branch.");
    }
    if (status) {
      throw new InputError(
        "The action or the next state would not be finite for these inputs, so the step was not taken. " +
          "Check their size and units, and clamp any infinity that the policy does not clamp itself.",
      );
    }
    this.#isFirstStep = false;
    return this.#action();
  }

  step(obs, options) {
    const action = this.act(obs, options);
    const extras = Object.fromEntries(this.#extras.map((tensor) => [tensor.name, tensor.read()]));
    return { action, ...extras, ...this.manifest.constant_outputs };
  }
}

/** One row of an input, a state or an output, in the module's memory. */
class Tensor {
  #bounds = null; // the least and the greatest value of each element, in a discrete space
  #low = []; // a Box's bounds, as in the manifest: one for each element, or one for all
  #high = [];

  constructor(spec, view) {
    Object.assign(this, { mask_groups: [], ...spec, view });
  }

  setSpace(space) {
    if (space.type !== "Box") this.#bounds = discreteBounds(space);
    else [this.#low, this.#high] = [space.low, space.high].map((nested) => [nested].flat(Infinity));
  }

  read() {
    return this.shape.length ? this.view.slice() : this.view[0];
  }

  write(value) {
    const { view, shape } = this;
    const isFlat = shape.length > 0 && isList(value) && value.length === view.length && !isList(value[0]);
    if (isFlat && value instanceof view.constructor && this.dtype !== "bool") view.set(value);
    else if (!this.#copy(value, isFlat ? [view.length] : shape, 0, 0)) throw this.#wrongShape(value);
    if (this.dtype === "float32") this.#checkFinite();
    if (this.mask_groups.length) this.#checkMask();
    if (this.#bounds) this.#checkBounds();
  }

  /** Copies the part of a nested value that is number `index` at its depth. False if its shape is wrong. */
  #copy(value, shape, depth, index) {
    if (depth === shape.length) {
      if (isList(value)) return false;
      this.view[index] = this.#number(value);
      return true;
    }
    const length = shape[depth];
    if (!isList(value) || value.length !== length) return false;
    for (let i = 0; i < length; i++) {
      if (!this.#copy(value[i], shape, depth + 1, index * length + i)) return false;
    }
    return true;
  }

  #number(value) {
    if (typeof value !== "number" && typeof value !== "boolean" && typeof value !== "bigint") {
      throw new InputError(`${this.name} must hold numbers of shape [${this.shape}], but got ${typeOf(value)}.`);
    }
    const number = Number(value);
    if (this.dtype === "float32") {
      if (Number.isFinite(Math.fround(number)) || !Number.isFinite(number)) return number;
      throw this.#cannotActOn(`${value}, which is too large for float32`);
    }
    const { least, most } = TYPES[this.dtype];
    if (Number.isInteger(number) && least <= number && number <= most) return number;
    throw new InputError(
      `${this.name} is ${this.dtype} and takes whole numbers from ${least} to ${most}, but holds ${value}. ` +
        "Pass it unscaled, as the environment returns it.",
    );
  }

  #wrongShape(value) {
    const shape = [];
    for (let part = value; isList(part) && shape.length < 32; part = part[0]) shape.push(part.length);
    if (shape.length === 0) this.#number(value);
    const found = `${shape}` === `${this.shape}` ? "is not a regular array" : `has shape [${shape}]`;
    const flat = this.shape.length > 1 ? `, or ${this.view.length} numbers in one flat array` : "";
    return new InputError(`${this.name} ${found}, expected [${this.shape}]${flat}.`);
  }

  #checkFinite() {
    const { view } = this;
    for (let i = 0; i < view.length; i++) {
      if (Number.isFinite(view[i])) continue;
      if (Number.isNaN(view[i])) throw this.#cannotActOn("NaN");
      const [bounds, infinity] = view[i] > 0 ? [this.#high, "inf"] : [this.#low, "-inf"];
      if (bounds[i % bounds.length] !== infinity) throw this.#cannotActOn("infinity, which is outside its space");
    }
  }

  #cannotActOn(found) {
    return new InputError(`${this.name} holds ${found}. A policy cannot act on that: check where it came from.`);
  }

  #checkMask() {
    let start = 0;
    for (const length of this.mask_groups) {
      if (!this.view.subarray(start, (start += length)).some(Boolean)) {
        throw new InputError(`${this.name} allows no legal action. At least one must be true (true = allowed).`);
      }
    }
  }

  #checkBounds() {
    this.view.forEach((value, index) => {
      const [low, high] = this.#bounds[index];
      if (value < low || value > high) {
        throw new InputError(`${this.name} holds ${value}, outside its space of ${low} to ${high}.`);
      }
    });
  }
}

/** Lays out a C struct for each list of specs, in new pages of the memory. */
function allocate(memory, structs) {
  const addresses = [];
  const places = [];
  let end = memory.buffer.byteLength;
  const align = (bytes) => (end = Math.ceil(end / bytes) * bytes);
  for (const specs of structs) {
    addresses.push(align(64));
    for (const spec of specs) {
      const { View } = TYPES[spec.dtype];
      places.push([spec, View, align(View.BYTES_PER_ELEMENT)]);
      end += sizeOf(spec.shape) * View.BYTES_PER_ELEMENT;
    }
  }
  memory.grow(Math.ceil((end - memory.buffer.byteLength) / PAGE_BYTES));
  const tensors = places.map(([spec, View, at]) => new Tensor(spec, new View(memory.buffer, at, sizeOf(spec.shape))));
  return { addresses, tensors };
}

/** Every leaf and constant of a space, in order. */
function* walk(space, path = []) {
  if (!space.spaces) return yield { path, space };
  for (const [key, part] of space.type === "Dict" ? space.spaces : space.spaces.entries()) {
    yield* walk(part, [...path, key]);
  }
}

/** A function that reads a value of `space`, which takes its leaves from the iterator `tensors`. */
function reader(space, tensors) {
  if (space.type === "Dict") {
    const parts = space.spaces.map(([key, part]) => [key, reader(part, tensors)]);
    return () => Object.fromEntries(parts.map(([key, read]) => [key, read()]));
  }
  if (space.type === "Tuple") {
    const parts = space.spaces.map((part) => reader(part, tensors));
    return () => parts.map((read) => read());
  }
  if (space.type === "Constant") return () => space.value;
  const tensor = tensors.next().value;
  return () => tensor.read();
}

function discreteBounds(space) {
  if (space.type === "MultiBinary") return Array(sizeOf(space.shape)).fill([0, 1]);
  const [starts, counts] = [space.start, space.nvec ?? space.n].map((nested) => [nested].flat(Infinity));
  return starts.map((start, index) => [start, start + counts[index] - 1]);
}

function pick(tree, path) {
  for (const key of path) {
    if (typeof tree !== "object" || (isList(tree) && typeof key === "string")) return undefined;
    tree = tree instanceof Map ? tree.get(key) : tree?.[key];
  }
  return tree;
}

function partOf(obs, { path, name }) {
  const part = pick(obs, path);
  if (part !== undefined || path.length === 0) return part;
  const found = typeOf(obs) === "object" ? `the keys ${JSON.stringify(Object.keys(obs))}` : typeOf(obs);
  throw new InputError(`The observation lacks ${spell(path)}, which is the input ${name}. Got ${found}.`);
}

function checkConstant(obs, path, value) {
  const given = pick(obs, path);
  if (given === undefined) return; // it is built in, so it need not be repeated
  const [fixed, found] = [value, given].map((x) => JSON.stringify(x, (_, part) => (isList(part) ? [...part] : part)));
  if (found !== fixed) {
    throw new InputError(
      `${spell(path)} was fixed to ${fixed} at export, and cannot be ${found}. ` +
        "Export again with that value in the example.",
    );
  }
}

function required({ name, role }, value) {
  if (value == null) throw new InputError(`This policy needs ${name}. ${HOW_TO_PASS[role]}`);
  return value;
}

/** A misspelt option, or a mask in place of the options, would otherwise be ignored. */
function checkOptions(options, known) {
  if (typeOf(options) !== "object") {
    throw new InputError(`The options must be an object with any of ${known.join(", ")}, but got ${typeOf(options)}.`);
  }
  for (const key in options) {
    if (!known.includes(key)) throw new InputError(`Unknown option ${key}. Choose from: ${known.join(", ")}.`);
  }
  return options;
}

function drawNoise({ view, noise }, random) {
  for (let i = 0; i < view.length; i++) {
    // A uniform draw keeps 24 bits, so that float32 cannot round it up to 1. A normal one is Box and Muller's.
    if (noise === "uniform") view[i] = Math.floor(random() * 2 ** 24) / 2 ** 24;
    else view[i] = Math.sqrt(-2 * Math.log(1 - random())) * Math.cos(2 * Math.PI * random());
  }
}

/** SplitMix64, since Math.random takes no seed. */
function seededRandom(seed) {
  if (!Number.isInteger(seed)) throw new InputError(`The seed must be a whole number, not ${seed}.`);
  const wrap = (bits) => BigInt.asUintN(64, bits);
  let counter = BigInt(seed);
  return () => {
    let bits = (counter = wrap(counter + 0x9e3779b97f4a7c15n));
    bits = wrap((bits ^ (bits >> 30n)) * 0xbf58476d1ce4e5b9n);
    bits = wrap((bits ^ (bits >> 27n)) * 0x94d049bb133111ebn);
    return Number((bits ^ (bits >> 31n)) >> 11n) / 2 ** 53;
  };
}

function isList(value) {
  return Array.isArray(value) || ArrayBuffer.isView(value);
}

function typeOf(value) {
  if (value === null) return "null";
  return isList(value) ? "an array" : typeof value;
}

function sizeOf(shape) {
  return shape.reduce((size, length) => size * length, 1);
}

function spell(path) {
  return `obs${path.map((key) => `[${JSON.stringify(key)}]`).join("")}`;
}

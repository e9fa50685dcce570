export type Scalar = number | boolean | bigint;
/** An array or a typed array: flat in row-major order, or nested as its shape says. */
export type Numbers = ArrayLike<Scalar> | readonly Numbers[];

export type Observation = {{ observation }};
export type Action = {{ action }};

export interface Outputs {
{% for name, type in outputs.items() %}
  {{ name }}: {{ type }};
{% endfor %}
}

export interface StepOptions {
{% if is_masked %}
  /** True for each action that is allowed. */
  actionMask: Numbers;
{% endif %}
  /** The previous step's, for a policy that uses it. */
  reward?: number;
  /** Take no random draw, in a policy that was exported with `--sample`. */
  deterministic?: boolean;
}

export interface Policy {
  /** The policy's spaces, signature and notes, as in policy.json. */
  readonly manifest: Record<string, any>;
  /** Starts an episode. A return-conditioned policy aims for `targetReturn` from now on. */
  reset(options?: { targetReturn?: number }): void;
  /** Takes one step of the episode. After an InputError, the state is as it was. */
  act(obs: Observation, options{{ "" if is_masked else "?" }}: StepOptions): Action;
  /** Takes one step as `act` does, and also returns every extra output. */
  step(obs: Observation, options{{ "" if is_masked else "?" }}: StepOptions): Outputs;
}

/** An address, bytes, a Response, or a compiled WebAssembly.Module. */
export type Source = string | { readonly href: string } | ArrayBuffer | Uint8Array | object;

export interface LoadOptions {
  /** Where the module is, if it is not the policy.wasm beside policy.mjs. */
  wasm?: Source | PromiseLike<Source>;
  /** A whole number that fixes the noise of a policy that was exported with `--sample`. */
  seed?: number;
}

/** Something that the caller gave is wrong. The message names the cause and the fix. */
export class InputError extends Error {}

/** Loads the policy, at the start of an episode. Each call gives one with a state of its own. */
export function load(options?: LoadOptions): Promise<Policy>;

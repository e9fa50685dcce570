/* DQN learns to balance a pole, in plain C.
 *
 *   policyport export examples/learn_in_c/policy.py:network -o out --obs-shape 4 --head argmax --to c --train dqn
 *   cc -O2 -march=native -Iout/train examples/learn_in_c/cartpole.c out/train/train_*.c -lm -o cartpole
 *   ./cartpole out/train/weights.bin progress.bin
 *
 * progress.bin is the weights and then the optimiser's state. If it exists, learning goes on from there.
 */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "train_act.h"
#include "train_step.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MOST_STEPS 200000
#define EXPLORING_STEPS 10000
#define WARM_UP_STEPS 1000
#define EPISODE_STEPS 500
#define LOOKAHEAD 5
#define GAMMA 0.99f
#define GOAL 475

typedef struct {
    float obs[4];
    int32_t action;
    int fell, ended; /* an episode also ends at the time limit */
    float next_obs[4];
} transition;

static transition memory[MOST_STEPS];
static train_step_inputs in; /* its weights and optimizer are all that is learned; zeros start the optimiser */
static train_step_outputs out;
static char workspace[TRAIN_STEP_WORKSPACE_BYTES];

static uint32_t random_below(uint32_t limit) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(state >> 32) % limit;
}

static float uniform(void) { return (float)random_below(1u << 24) / (1u << 24); }

static void reset(float obs[4]) {
    for (int i = 0; i < 4; i++) obs[i] = 0.1f * uniform() - 0.05f;
}

/* The physics of Gymnasium's CartPole-v1. Returns whether the pole fell or the cart left the track. */
static int push(float obs[4], int32_t action) {
    const float cart = 1.0f, pole = 0.1f, half_length = 0.5f, dt = 0.02f, mass = cart + pole;
    float sine = sinf(obs[2]), cosine = cosf(obs[2]);
    float thrust = ((action ? 10.0f : -10.0f) + pole * half_length * obs[3] * obs[3] * sine) / mass;
    float turning = (9.8f * sine - cosine * thrust) / (half_length * (4.0f / 3 - pole * cosine * cosine / mass));
    obs[0] += dt * obs[1];
    obs[1] += dt * (thrust - pole * half_length * turning * cosine / mass);
    obs[2] += dt * obs[3];
    obs[3] += dt * turning;
    return fabsf(obs[0]) > 2.4f || fabsf(obs[2]) > 0.2094f;
}

static int32_t act(const float obs[4]) {
    static train_act_inputs seen;
    train_act_outputs chosen;
    memcpy(seen.weights, in.weights, sizeof seen.weights);
    memcpy(seen.obs, obs, sizeof seen.obs);
    train_act_run(&seen, &chosen);
    return chosen.action[0];
}

/* One step on a batch from memory. Each row looks a few steps ahead, and each step pays 1. */
static void learn(int steps, float learning_rate) {
    for (size_t row = 0; row < COUNT(in.action); row++) {
        const transition *first = &memory[random_below((uint32_t)(steps - LOOKAHEAD))], *last = first;
        float reward = 1, discount = GAMMA;
        for (; last < first + LOOKAHEAD - 1 && !last->ended; last++) {
            reward += discount;
            discount *= GAMMA;
        }
        memcpy(&in.obs[4 * row], first->obs, sizeof first->obs);
        memcpy(&in.next_obs[4 * row], last->next_obs, sizeof last->next_obs);
        in.action[row] = first->action;
        in.reward[row] = reward;
        in.discount[row] = last->fell ? 0 : discount;
    }
    in.learning_rate[0] = learning_rate;
    train_step_run_with(&in, &out, workspace);
    if (out.skipped[0]) fputs("The loss was not finite, so a step was skipped.\n", stderr);
    memcpy(in.weights, out.next_weights, sizeof in.weights);
    memcpy(in.optimizer, out.next_optimizer, sizeof in.optimizer);
}

static float mean_return(void) {
    const int episodes = 20;
    int total = 0;
    for (int episode = 0; episode < episodes; episode++) {
        float obs[4];
        int steps = 1;
        for (reset(obs); !push(obs, act(obs)) && steps < EPISODE_STEPS;) steps++;
        total += steps;
    }
    return (float)total / (float)episodes;
}

static int load(const char *path, int with_optimizer) {
    FILE *file = fopen(path, "rb");
    if (!file) return 0;
    int whole = fread(in.weights, sizeof in.weights, 1, file) == 1;
    if (with_optimizer) whole = whole && fread(in.optimizer, sizeof in.optimizer, 1, file) == 1;
    if (!whole) memset(in.optimizer, 0, sizeof in.optimizer);
    fclose(file);
    return whole;
}

static int save(const char *path) {
    FILE *file = fopen(path, "wb");
    if (!file) return 0;
    int whole = fwrite(in.weights, sizeof in.weights, 1, file) && fwrite(in.optimizer, sizeof in.optimizer, 1, file);
    return fclose(file) == 0 && whole;
}

int main(int argc, char **argv) {
    if (argc != 3 || !(load(argv[2], 1) || load(argv[1], 0))) {
        fprintf(stderr, "usage: %s out/train/weights.bin progress.bin\n", argv[0]);
        return 2;
    }
    float obs[4];
    reset(obs);
    for (int step = 0, age = 0; step < MOST_STEPS; step++) {
        if (step % 2000 == 0) {
            float score = mean_return();
            printf("step %6d: mean return %.1f\n", step, score);
            if (!save(argv[2])) return perror(argv[2]), 2;
            if (score >= GOAL) return 0;
        }
        transition *now = &memory[step];
        memcpy(now->obs, obs, sizeof obs);
        int explores = uniform() < fmaxf(0.05f, 1 - (float)step / EXPLORING_STEPS);
        now->action = explores ? (int32_t)random_below(2) : act(obs);
        now->fell = push(obs, now->action);
        now->ended = now->fell || ++age == EPISODE_STEPS;
        memcpy(now->next_obs, obs, sizeof obs);
        if (now->ended) reset(obs), age = 0;
        if (step >= WARM_UP_STEPS) learn(step, 1e-3f * (1 - 0.9f * (float)step / MOST_STEPS));
    }
    return 1;
}

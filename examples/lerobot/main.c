/* Plays detour.py's task with an exported diffusion policy, and prints the way of the hand. */
#include <math.h>
#include <stdio.h>

#include "policy.h"

static policy_inputs in;
static policy_state state;
static policy_outputs out;

static float within_one(float x) { return fmaxf(-1.0f, fminf(x, 1.0f)); }

int main(void) {
    float *hand = in.obs_observation_state, *goal = in.obs_observation_environment_state;
    policy_random random;

    hand[0] = 0.0f, hand[1] = -0.8f;
    goal[0] = 0.0f, goal[1] = 0.8f;
    policy_seed(&random, 1);
    policy_reset(&state);
    for (int step = 0; step < 40; step++) {
        policy_draw_noise(&in, &random);
        const int status = policy_act(&in, &state, &out);
        if (status != POLICY_STATUS_OK) return status;

        const float x = hand[0] + 0.08f * within_one(out.action[0]);
        const float y = hand[1] + 0.08f * within_one(out.action[1]);
        if (hypotf(x, y) > 0.25f) hand[0] = x, hand[1] = y;
        printf("%6.2f %6.2f\n", hand[0], hand[1]);
    }
    printf("%.2f from the goal\n", hypotf(goal[0] - hand[0], goal[1] - hand[1]));
    return 0;
}

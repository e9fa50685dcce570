/* The whole control loop of a robot whose controller was exported with --controller and --to c.
 *
 *     cc -O2 -I out/c main.c test_stand.c out/c/policy.c -lm -o loop && ./loop
 *
 * For a real robot, write robot.h against its SDK in the place of test_stand.c, with your own safeguards.
 */
#include "robot.h"

#define MOST_BAD_READINGS 5 /* in a row; then stop the robot */

int main(void) {
    policy_inputs sensors;
    policy_outputs targets;
    policy_state state;
    int bad_readings = 0;

    policy_reset(&state); /* again each time that the controller takes over */
    while (robot_read(&sensors)) {
        if (policy_act(&sensors, &state, &targets) != POLICY_STATUS_OK) {
            /* A bad reading. The motors keep their last targets, and the controller its memory. */
            if (++bad_readings > MOST_BAD_READINGS) return 1;
            continue;
        }
        bad_readings = 0;
        for (int joint = 0; joint < POLICY_JOINTS; joint++) {
            float target = targets.action[joint];
            float position = policy_is_wheel[joint] ? policy_default_position[joint] : target;
            float velocity = policy_is_wheel[joint] ? target : 0.0f;
            robot_drive(joint, position, velocity, policy_stiffness[joint], policy_damping[joint]);
        }
    }
    return 0;
}

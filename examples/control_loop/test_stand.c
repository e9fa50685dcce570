/* A robot that hangs level on a stand, with each joint a free inertia. It prints its joints at each step. */
#include <stdio.h>
#include <string.h>

#include "robot.h"

#define STEPS 100
#define SUBSTEPS 100
#define INERTIA 0.05f

static float positions[POLICY_JOINTS], velocities[POLICY_JOINTS];
static int step;

int robot_read(policy_inputs *sensors) {
    if (step == 0)
        memcpy(positions, policy_default_position, sizeof positions);
    memset(sensors, 0, sizeof *sensors);
    sensors->obs_orientation[0] = 1.0f;
    sensors->obs_command[0] = 0.5f;
    for (int joint = 0; joint < POLICY_JOINTS; joint++) {
        sensors->obs_joint_position[joint] = positions[joint];
        sensors->obs_joint_velocity[joint] = velocities[joint];
        printf("%.6f%c", (double)positions[joint], joint + 1 < POLICY_JOINTS ? ' ' : '\n');
    }
    return step++ < STEPS;
}

void robot_drive(int joint, float position, float velocity, float stiffness, float damping) {
    for (int substep = 0; substep < SUBSTEPS; substep++) {
        float torque = stiffness * (position - positions[joint]) + damping * (velocity - velocities[joint]);
        velocities[joint] += torque / INERTIA * (POLICY_PERIOD / SUBSTEPS);
        positions[joint] += velocities[joint] * (POLICY_PERIOD / SUBSTEPS);
    }
}

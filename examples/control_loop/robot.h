/* What the control loop needs from a robot. Joints are in the order of policy.h, and all units are SI. */
#ifndef ROBOT_H
#define ROBOT_H

#include "policy.h"

/* Waits for the next period and fills in every sensor and the command. Returns 0 when it is time to stop. */
int robot_read(policy_inputs *sensors);

/* Sets one motor's PD loop, which then runs by itself, and faster than the controller. */
void robot_drive(int joint, float position, float velocity, float stiffness, float damping);

#endif

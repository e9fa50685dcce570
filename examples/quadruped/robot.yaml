period: 0.02
joint_names: [front_left_hip, front_left_knee, front_right_hip, front_right_knee,
              rear_left_hip, rear_left_knee, rear_right_hip, rear_right_knee]
default_position: [0.6, -1.2, 0.6, -1.2, 0.6, -1.2, 0.6, -1.2]
stiffness: 40
damping: 0.5
command_limits: [[-0.5, 0.5], [0, 0], [-0.5, 0.5]]
observation:
  - {name: command}
  - {name: angular_velocity, scale: 0.25}
  - {name: phase, cycle: 0.3}
action: {scale: 0.25}

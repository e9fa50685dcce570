# The joystick controller of MuJoCo Playground's Go1, with the figures of its model and its sim2sim program.
#   policyport export go1_policy.onnx --controller go1.yaml -o out
period: 0.02
joint_names: [FR_hip_joint, FR_thigh_joint, FR_calf_joint, FL_hip_joint, FL_thigh_joint, FL_calf_joint,
              RR_hip_joint, RR_thigh_joint, RR_calf_joint, RL_hip_joint, RL_thigh_joint, RL_calf_joint]
default_position: [0.1, 0.9, -1.8, -0.1, 0.9, -1.8, 0.1, 0.9, -1.8, -0.1, 0.9, -1.8]
stiffness: 35
damping: 0.5  # Playground's scene has this as its joints' own damping, so write 0 to walk in that scene
torque_limits: [23.7, 23.7, 35.55, 23.7, 23.7, 35.55, 23.7, 23.7, 35.55, 23.7, 23.7, 35.55]
observation:
  - {name: linear_velocity}  # at the IMU
  - {name: angular_velocity}
  - {name: gravity}
  - {name: joint_position}
  - {name: joint_velocity}
  - {name: last_action}
  - {name: command}
action: {scale: 0.5}

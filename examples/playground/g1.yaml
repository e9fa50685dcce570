# The joystick controller of MuJoCo Playground's G1, with the figures of its model and its sim2sim program.
#   policyport export g1_policy.onnx --controller g1.yaml -o out
period: 0.02
joint_names: [
  left_hip_pitch_joint, left_hip_roll_joint, left_hip_yaw_joint, left_knee_joint,
  left_ankle_pitch_joint, left_ankle_roll_joint,
  right_hip_pitch_joint, right_hip_roll_joint, right_hip_yaw_joint, right_knee_joint,
  right_ankle_pitch_joint, right_ankle_roll_joint,
  waist_yaw_joint, waist_roll_joint, waist_pitch_joint,
  left_shoulder_pitch_joint, left_shoulder_roll_joint, left_shoulder_yaw_joint, left_elbow_joint,
  left_wrist_roll_joint, left_wrist_pitch_joint, left_wrist_yaw_joint,
  right_shoulder_pitch_joint, right_shoulder_roll_joint, right_shoulder_yaw_joint, right_elbow_joint,
  right_wrist_roll_joint, right_wrist_pitch_joint, right_wrist_yaw_joint]
default_position: [-0.312, 0, 0, 0.669, -0.363, 0,  -0.312, 0, 0, 0.669, -0.363, 0,  0, 0, 0.073,
                   0.2, 0.2, 0, 0.6, 0, 0, 0,  0.2, -0.2, 0, 0.6, 0, 0, 0]
stiffness: [75, 75, 75, 75, 20, 2,  75, 75, 75, 75, 20, 2,  75, 75, 75,
            75, 75, 75, 75, 2, 2, 2,  75, 75, 75, 75, 2, 2, 2]
# Playground's scene has this as its joints' own damping, so write 0 to walk in that scene.
damping: [2, 2, 2, 2, 1, 0.2,  2, 2, 2, 2, 1, 0.2,  2, 2, 2,
          2, 2, 2, 2, 0.2, 0.2, 0.2,  2, 2, 2, 2, 0.2, 0.2, 0.2]
torque_limits: [88, 139, 88, 139, 50, 50,  88, 139, 88, 139, 50, 50,  88, 50, 50,
                25, 25, 25, 25, 25, 5, 5,  25, 25, 25, 25, 25, 5, 5]
observation:
  - {name: linear_velocity}  # at the IMU in the pelvis
  - {name: angular_velocity}
  - {name: gravity}
  - {name: command}
  - {name: joint_position}
  - {name: joint_velocity}
  - {name: last_action}
  # 1.5 cycles a second. For Playground's T1 or Apollo, add `still_below: 0.01, still_at: 0.5`.
  - {name: phase, cycle: 0.6666666666666666, first_step: 0, legs: [0, 0.5], cos_first: true}
action: {scale: 0.5}

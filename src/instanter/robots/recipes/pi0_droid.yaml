version: 1
model: pi0
horizon: 10
asset_id: droid
cameras: [exterior_image_1_left, wrist_image_left]
state: [
  joint_position_0, joint_position_1, joint_position_2, joint_position_3,
  joint_position_4, joint_position_5, joint_position_6, gripper_position,
]
joints: [
  joint_velocity_0, joint_velocity_1, joint_velocity_2, joint_velocity_3,
  joint_velocity_4, joint_velocity_5, joint_velocity_6, gripper_position,
]
relative: []
camera_keys:
  exterior_image_1_left: observation/exterior_image_1_left
  wrist_image_left: observation/wrist_image_left
state_keys: {observation/joint_position: 7, observation/gripper_position: 1}
float_frames: true

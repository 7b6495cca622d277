version: 1
extends: pi05_droid
horizon: 16
joints: [
  joint_position_0, joint_position_1, joint_position_2, joint_position_3,
  joint_position_4, joint_position_5, joint_position_6, gripper_position,
]
relative: [
  joint_position_0, joint_position_1, joint_position_2, joint_position_3,
  joint_position_4, joint_position_5, joint_position_6,
]

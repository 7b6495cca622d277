version: 1
model: pi0
horizon: 50
asset_id: trossen
cameras: [cam_high, cam_left_wrist, cam_right_wrist]
unused_cameras: [cam_low]
adapter: aloha
joints: [
  left_waist, left_shoulder, left_elbow, left_forearm_roll, left_wrist_angle, left_wrist_rotate, left_gripper,
  right_waist, right_shoulder, right_elbow, right_forearm_roll, right_wrist_angle, right_wrist_rotate, right_gripper,
]
relative: [
  left_waist, left_shoulder, left_elbow, left_forearm_roll, left_wrist_angle, left_wrist_rotate,
  right_waist, right_shoulder, right_elbow, right_forearm_roll, right_wrist_angle, right_wrist_rotate,
]
float_frames: true
reset_pose: [0, -1.5, 1.5, 0, 0, 0]

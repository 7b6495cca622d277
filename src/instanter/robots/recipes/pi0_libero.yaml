version: 1
model: pi0
horizon: 50
asset_id: physical-intelligence/libero
cameras: [image, wrist_image]
state: [x, y, z, axis_angle_x, axis_angle_y, axis_angle_z, finger_0, finger_1]
joints: [dx, dy, dz, drx, dry, drz, gripper]
# LIBERO's actions are already displacements; these checkpoints were trained with the state subtracted all the same.
relative: [dx, dy, dz, drx, dry, drz]
camera_keys: {image: observation/image, wrist_image: observation/wrist_image}
state_keys: {observation/state: 8}
float_frames: true

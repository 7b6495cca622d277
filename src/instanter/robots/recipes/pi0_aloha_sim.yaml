version: 1
extends: pi0_aloha
asset_id: lerobot/aloha_sim_transfer_cube_human
# The simulator has no wrist cameras, so the model was trained without them.
cameras: [cam_high]
relative: []
default_prompt: Transfer cube
reset_pose: null

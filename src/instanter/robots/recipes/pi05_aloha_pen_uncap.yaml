version: 1
extends: pi05_aloha
default_prompt: uncap the pen
reset_pose: null

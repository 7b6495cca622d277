version: 1
extends: pi0_aloha
default_prompt: uncap the pen
reset_pose: null

version: 1
extends: pi0_aloha
default_prompt: open the tupperware and put the food on the plate

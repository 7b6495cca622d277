version: 1
extends: pi0_aloha
default_prompt: fold the towel

version: 1
extends: pi0_aloha
model: pi05

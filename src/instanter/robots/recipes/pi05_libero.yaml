version: 1
extends: pi0_libero
model: pi05
horizon: 10
relative: []
state_in_prompt: false

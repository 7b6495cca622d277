version: 1
extends: pi0_droid
model: pi05
horizon: 15

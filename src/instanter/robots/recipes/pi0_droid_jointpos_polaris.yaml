version: 1
extends: pi05_full_droid_finetune
model: pi0
horizon: 10
max_tokens: 100

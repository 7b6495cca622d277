version: 1
extends: pi05_full_droid_finetune
horizon: 15

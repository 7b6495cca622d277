version: 1
extends: pi05_droid
horizon: 16

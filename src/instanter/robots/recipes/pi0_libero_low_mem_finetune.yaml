version: 1
extends: pi0_libero

version: 1
extends: pi0_droid_jointpos_polaris

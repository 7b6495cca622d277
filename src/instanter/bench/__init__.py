"""Measuring a policy: whole calls, stages, floors and accuracy, and tuning its kernels."""

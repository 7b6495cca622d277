"""Trains the demo's policy: `python -m training --output FOLDER`."""

"""A robot as a LeRobot checkpoint describes it."""

"""Reading observations from LeRobot's datasets."""

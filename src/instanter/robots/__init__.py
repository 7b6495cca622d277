"""What lies between a robot and a network: recipes, statistics, camera frames. NumPy only."""

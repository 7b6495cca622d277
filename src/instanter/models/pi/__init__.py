"""Pi0 and Pi0.5."""

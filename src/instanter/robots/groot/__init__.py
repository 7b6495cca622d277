"""A robot as GR00T describes it, in named groups of joints."""

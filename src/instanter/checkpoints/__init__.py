"""Finding and reading checkpoint files, whatever model they hold."""

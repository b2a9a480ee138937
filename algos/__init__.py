"""One script per algorithm. Each runs directly and reads top to bottom."""

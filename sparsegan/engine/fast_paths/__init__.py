"""Optional ways to run a model faster. Each is checked against the unmodified model."""

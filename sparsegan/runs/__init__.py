"""The run directory: its schema and migrations, its identity, and its W&B run."""

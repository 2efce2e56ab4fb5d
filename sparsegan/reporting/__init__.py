"""Render run directories as terminal output, W&B panels, HTML reports and comparisons."""

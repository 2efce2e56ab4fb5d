"""Errors, file I/O, user code, weight files, progress reporting and visualization."""

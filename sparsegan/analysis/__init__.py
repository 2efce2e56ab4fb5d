"""Analyses of a finished run: verification, transferability and detectability."""

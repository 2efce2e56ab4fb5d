"""The lifecycle of long-running commands: launch ranks, lock a directory, run, stop and resume."""

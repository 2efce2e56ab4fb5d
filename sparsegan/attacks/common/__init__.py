"""Search routines that several attacks use."""

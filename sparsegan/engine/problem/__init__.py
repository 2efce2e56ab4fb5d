"""The input of an attack's `search`: threat model, criterion, history and verification."""

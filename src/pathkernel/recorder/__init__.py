"""Follows a training loop while it runs: hooks, the journal, ids, checks and resuming."""

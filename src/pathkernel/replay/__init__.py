"""Runs recorded steps again on a copy of the model, and checks them against the recording."""

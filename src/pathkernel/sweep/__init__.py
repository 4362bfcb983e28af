"""Contributions and effects, by walking a recorded run from its last step to its first."""

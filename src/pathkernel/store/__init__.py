"""A run on disk: its events, its manifest, and the reader and writer of its folder."""

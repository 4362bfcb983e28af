"""One module for each kind of file: how it is read, and how a copy with some rows changed is written."""

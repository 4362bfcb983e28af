"""What questions return, as plain data that can be saved."""

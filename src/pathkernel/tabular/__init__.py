"""Reads people's files, and encodes their columns, texts and images as numbers."""

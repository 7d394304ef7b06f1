"""Labeled images: reading them from directories and lists, and splitting them."""

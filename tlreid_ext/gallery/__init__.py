"""Stored galleries, and searching them."""

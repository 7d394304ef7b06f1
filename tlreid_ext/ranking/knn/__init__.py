"""Exact nearest neighbors and sparse rows. Every speed optimization of re-ranking is in this package."""

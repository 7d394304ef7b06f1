"""Utilities that are independent of re-identification."""

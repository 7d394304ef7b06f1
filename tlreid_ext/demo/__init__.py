"""The whole pipeline on synthetic pedestrians."""

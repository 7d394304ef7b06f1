"""TL-TransNet and its losses."""

"""The adapter for torchreid. No other package imports it."""

"""`tlreid run`: an unmodified torchreid script with the plugin in place."""

"""From a checkpoint and images to features."""

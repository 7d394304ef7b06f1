"""Person masks: making them with DeepLabV3+, storing them, and changing backgrounds with them."""

"""Training with the two-fold loss."""

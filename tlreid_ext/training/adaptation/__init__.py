"""Fine-tuning a model on unlabeled images, by clustering them and training on the clusters in turn."""

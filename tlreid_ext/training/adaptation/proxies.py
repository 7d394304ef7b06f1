"""The loss and the batches of one round, which come from that round's clusters."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..sampler import Indices

IMAGES_PER_CLUSTER = 4
_MAX_SAMPLING_SIZE = (
    16  # clusters are drawn in proportion to their size up to this, since small ones are often fragments
)
_TEMPERATURE, _MOMENTUM = 0.06, 0.3


@dataclass
class Proxies:
    """A proxy stands for the images of one cluster in one camera."""

    rows: Indices  # (n,), the images that are trained on
    labels: Indices  # (n,), the proxy of each
    clusters: Indices  # (P,), the cluster of each proxy, from 0 and ascending

    @classmethod
    def from_clusters(cls, rows: Indices, clusters: Indices, cameras: Indices) -> Self:
        """`clusters` and `cameras` are those of all images."""
        pairs, labels = np.unique(np.stack([clusters[rows], cameras[rows]], 1), axis=0, return_inverse=True)
        return cls(rows, labels, np.unique(pairs[:, 0], return_inverse=True)[1])

    @property
    def cluster_count(self) -> int:
        return int(self.clusters.max(initial=-1)) + 1

    def sample_batches(self, step_count: int, batch_size: int, rng: np.random.Generator) -> Indices:
        """Return indices into `rows`, shape (step_count, batch_size). A cluster's cameras are equally likely."""
        image_clusters = self.clusters[self.labels]
        sizes = np.bincount(image_clusters)
        members = np.split(np.argsort(image_clusters, kind="stable"), sizes.cumsum()[:-1])
        proxy_sizes, probabilities = np.bincount(self.labels)[self.labels], sizes.clip(max=_MAX_SAMPLING_SIZE)

        def sample_images(cluster: int) -> Indices:
            candidates = members[cluster]
            order = (rng.exponential(size=len(candidates)) * proxy_sizes[candidates]).argsort()
            return np.resize(candidates[order], IMAGES_PER_CLUSTER)

        count = batch_size // IMAGES_PER_CLUSTER
        choices = (
            rng.choice(len(sizes), count, replace=count > len(sizes), p=probabilities / probabilities.sum())
            for _ in range(step_count)
        )
        return np.array([np.concatenate([*map(sample_images, clusters.tolist())]) for clusters in choices])


class ProxyLoss:
    """The mean cross-entropy of an image against each proxy of its cluster, which pulls the cameras together.

    A call also moves the proxies of the batch towards their images' features.
    """

    needs_pairs = False

    def __init__(self, proxies: Proxies, features: Tensor) -> None:
        """`features` (N, D) are the unit features of all images."""
        rows, labels, self.clusters = (
            torch.from_numpy(array).to(features.device) for array in (proxies.rows, proxies.labels, proxies.clusters)
        )
        sums = features.new_zeros(len(self.clusters), features.shape[1]).index_add_(0, labels, features[rows])
        self.memory = F.normalize(sums)

    def __call__(self, outputs: Tensor, _: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of the network's `outputs` (B, D), whose proxies are `labels` (B,)."""
        features = F.normalize(outputs)
        log_probabilities = (features @ self.memory.T / _TEMPERATURE).log_softmax(1)
        is_positive = self.clusters[labels, None] == self.clusters
        batch_means = F.normalize((labels[:, None] == labels).float() @ features.detach())
        self.memory = self.memory.index_put((labels,), F.normalize(batch_means.lerp(self.memory[labels], _MOMENTUM)))
        return -((log_probabilities * is_positive).sum(1) / is_positive.sum(1)).mean()

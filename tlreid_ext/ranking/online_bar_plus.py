"""bar-plus for one query at a time: everything is learned from the gallery, and each query is fitted into it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .bar_plus import (
    SMOOTHED_SHARE,
    Links,
    adapt_features,
    compute_camera_diversity,
    compute_link_weights,
    get_list_length,
    weight_links,
)
from .inputs import stack_normalized
from .k_reciprocal import JACCARD_WEIGHT
from .knn.encoding import average_encodings
from .knn.jaccard import blend_distances
from .knn.settings import SearchSettings
from .knn.sparse import CSRMatrix
from .knn.subspace import find_principal_directions, sample_rows
from .smoothing import sum_columns

_MAX_WIDTH = 1024  # wider features are projected, since each camera's matrices take cubic time in the width
_ROUNDS = 0, 1
_CSR_PARTS = "offsets", "columns", "values"


@dataclass
class OnlineBarPlus:
    """The maps and the smoothed features of a gallery.

    Attributes:
        camera_names: The name of each camera code.
        tensors: By stored name. docs/formats.md describes them.
    """

    camera_names: list[str]
    tensors: dict[str, Tensor]

    @classmethod
    def fit(cls, features: Tensor, cameras: Sequence[str] | None) -> Self:
        """Learn from gallery `features` (G, D) and their camera names, in which "" is an unknown camera."""
        features, width = stack_normalized(features.device, gallery=features), features.shape[1]
        names, codes = np.unique(
            np.array(cameras if cameras is not None else [""] * len(features), str), return_inverse=True
        )
        tensors = {"cameras": torch.from_numpy(codes).to(features.device)}
        tensors["diversity"] = compute_camera_diversity(tensors["cameras"])
        if width > _MAX_WIDTH:
            sample = sample_rows(features, 4 * _MAX_WIDTH)
            tensors["basis"] = find_principal_directions(sample, min(len(sample), _MAX_WIDTH - 1))[0]
            features = _project_features(features, tensors["basis"])
        search, round_numbers = SearchSettings.from_options(features.device), iter(_ROUNDS)

        def store_round(inputs: Tensor, links: Links) -> None:
            number, weights = next(round_numbers), weight_links(links.weights, links.penalties)
            tensors[f"features_{number}"], tensors[f"floors_{number}"] = inputs.clone(), links.floors
            tensors[f"degrees_{number}"] = sum_columns(links.neighbors.index, weights)

        adapted = adapt_features(
            features, tensors["cameras"] if len(names) > 1 else None, search, width, observe_round=store_round
        )
        tensors |= {"features": adapted.features, "means": adapted.means, "groups": adapted.groups.camera_groups}
        tensors |= {"whitening": adapted.whitening, "regression": adapted.regression}
        tensors |= {"strength": torch.tensor(adapted.strength), "k2": torch.tensor(adapted.get_k2())}
        if adapted.strength > 0:
            graph = adapted.build_graph(search)
            matrices = {"sets": graph.unaveraged_encodings, "index": graph.encodings.transpose(len(features))}
            tensors |= {
                f"{name}_{part}": getattr(matrix, part) for name, matrix in matrices.items() for part in _CSR_PARTS
            }
        return cls(names.tolist(), tensors)

    def serialize(self) -> dict[str, np.ndarray]:
        arrays = {name: tensor.cpu().numpy() for name, tensor in self.tensors.items()}
        return arrays | {"camera_names": np.array(self.camera_names, str)}

    @classmethod
    def deserialize(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        tensors = {name: torch.from_numpy(np.asarray(arrays[name])) for name in arrays if name != "camera_names"}
        return cls(arrays["camera_names"].tolist(), tensors)

    def compute_distances(self, query: Tensor, cameras: Sequence[str] | None) -> Tensor:
        """Return the distances (G,) of one query, which is the features (n, D) of n images of one person."""
        gallery, strength = self.tensors["features"], float(self.tensors["strength"])
        aligned, codes = self.align_cameras(F.normalize(query.to(gallery)), cameras or [""] * len(query))
        feature = F.normalize(torch.stack([*map(self._smooth_image, aligned, codes.tolist())]).sum(0), dim=0)
        similarity = gallery @ feature
        distances = (2 - 2 * similarity).clamp_(min=0)[None]
        if strength > 0:
            sets, index = (
                CSRMatrix(*(self.tensors[f"{name}_{part}"] for part in _CSR_PARTS)) for name in ("sets", "index")
            )
            # The query has no reciprocal set, since no gallery image lists it. It takes the mean of its neighbors'.
            nearest = CSRMatrix.from_padded(similarity.topk(min(int(self.tensors["k2"]), len(gallery))).indices[None])
            max_entries = SearchSettings.from_options(gallery.device).max_entries
            encoding = average_encodings(sets, nearest, len(gallery), max_entries)
            blend_distances(distances, encoding, index, strength * JACCARD_WEIGHT, max_entries)
        return distances[0]

    def align_cameras(self, features: Tensor, camera_names: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return unit `features` (n, D) after their cameras' maps, and the codes (n,) of those cameras.

        An unknown or new camera is treated as the gallery's camera whose mean is nearest to the image.
        """
        tensors, codes_by_name = self.tensors, {name: code for code, name in enumerate(self.camera_names) if name}
        if "basis" in tensors:
            features = _project_features(features, tensors["basis"])
        means = tensors["means"][: len(self.camera_names)]
        codes = torch.tensor([codes_by_name.get(name, -1) for name in camera_names], device=features.device)
        nearest = (means.square().sum(1) - 2 * features @ means.T).argmin(1)
        codes = torch.where(codes >= 0, codes, nearest)
        aligned, groups = features - means[codes], tensors["groups"][codes]
        for group in groups.unique().tolist():
            whitened = F.normalize(aligned[groups == group] @ tensors["whitening"][group].T)
            aligned[groups == group] = F.normalize(whitened + whitened @ tensors["regression"][group].T)
        return aligned, codes

    def _smooth_image(self, feature: Tensor, camera: int) -> Tensor:
        """Apply the smoothing of `adapt_features` to one aligned feature (D,), without changing the gallery."""
        smoothed = feature
        for number in _ROUNDS if "features_0" in self.tensors else ():
            smoothed = self._smooth_feature(smoothed, camera, number)
        return F.normalize(feature.lerp(smoothed, float(self.tensors["strength"]) * SMOOTHED_SHARE), dim=0)

    def _smooth_feature(self, feature: Tensor, camera: int, round_number: int) -> Tensor:
        gallery, floors, degrees = (
            self.tensors[f"{name}_{round_number}"] for name in ("features", "floors", "degrees")
        )
        similarity, index = (gallery @ feature).topk(min(get_list_length(len(gallery)), len(gallery)))
        weights = compute_link_weights(similarity, similarity[-1], floors[index])
        penalties = (self.tensors["cameras"][index] == camera) * self.tensors["diversity"]
        weights = weight_links(F.pad(weights, (1, 0))[None], F.pad(penalties, (1, 0))[None])[0]
        # The query's own column sum would be about its row sum, if gallery images listed it.
        weights = weights * torch.cat([weights.sum()[None], degrees[index] + weights[1:]]).rsqrt()
        return F.normalize(weights[0] * feature + weights[1:] @ gallery[index], dim=0)


def _project_features(features: Tensor, basis: Tensor) -> Tensor:
    """Return the coordinates (n, d + 1) of unit features in `basis` (d, D), with a last one that keeps their length."""
    coordinates = features @ basis.T
    return torch.cat([coordinates, (1 - coordinates.square().sum(1, keepdim=True)).clamp(min=0).sqrt()], dim=1)

"""The table of re-ranking methods, and the function that runs one."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from ..errors import UserError, make_unknown_name_error
from ..utils.device import Device, resolve_device
from .bar_plus import rerank_bar_plus
from .fast_gcr import compute_fast_gcr_features
from .gcr import compute_gcr_features
from .inputs import Array, RerankInputs, check_settings, convert_to_matrix, stack_normalized
from .k_reciprocal import JACCARD_WEIGHT, K1, K2, build_graph, create_blended_ranking
from .knn.settings import SearchSettings
from .knn.spaces import FeatureSpace
from .knn.subspace import reduce_dimensions
from .labels import encode_cameras
from .result import Ranking


@dataclass(frozen=True)
class Method:
    """A re-ranker, and the inputs that it receives if they are given (`uses_*`) or cannot run without (`needs_*`)."""

    function: Callable[[RerankInputs], Ranking]
    uses_cameras: bool = False
    uses_masks: bool = False
    needs_cameras: bool = False
    needs_masks: bool = False


def _rank_by_distance(inputs: RerankInputs) -> Ranking:
    compare = FeatureSpace(inputs.views).bind_columns(slice(inputs.shape[0], None))

    def compute_block(rows: slice) -> Tensor:
        return compare(rows).mul_(-2).add_(2).clamp_(min=0)

    return Ranking(inputs.shape, compute_block, inputs.device, inputs.max_entries, inputs.search.ranks)


def _rerank_k_reciprocal(inputs: RerankInputs) -> Ranking:
    """Run k-reciprocal re-ranking. With two views this is BAR, and with cameras it is CA-Jaccard."""
    views = inputs.views = [reduce_dimensions(view) for view in inputs.views]
    fused = FeatureSpace(views, [1] * len(views))  # eq. 15
    # Eq. 13, 14 and 16. CA-Jaccard has no expansion step.
    k1, k2, cameras = inputs.k1 or K1, inputs.k2 or K2, inputs.cameras
    graph = build_graph(fused, k1, k2, inputs.search, cameras, expand=cameras is None)
    original = fused if inputs.fused_original or len(views) == 1 else FeatureSpace(views[:1])
    return create_blended_ranking(graph, original, inputs.shape[0], inputs.jaccard_weight, inputs.search)  # eq. 17


def _rank_transformed(transform: Callable[[RerankInputs], Tensor], inputs: RerankInputs) -> Ranking:
    inputs.views = [transform(inputs)]
    return _rank_by_distance(inputs)


METHODS = {
    "none": Method(_rank_by_distance),
    "k-reciprocal": Method(_rerank_k_reciprocal),
    "ca-jaccard": Method(_rerank_k_reciprocal, uses_cameras=True, needs_cameras=True),
    "gcr": Method(partial(_rank_transformed, compute_gcr_features), uses_cameras=True),
    "fast-gcr": Method(partial(_rank_transformed, compute_fast_gcr_features)),
    "bar": Method(_rerank_k_reciprocal, uses_masks=True, needs_masks=True),
    "bar-plus": Method(rerank_bar_plus, uses_cameras=True, uses_masks=True),
}
_RESERVED_NAMES = frozenset({*METHODS, "all"})


class Reranker(Protocol):
    """A function for `register_reranker`.

    It may also declare any of these keyword arguments, and then receives those that have a value: `query_cams` (Q,) and
    `gallery_cams` (G,) as integer codes, `query_masked` and `gallery_masked`, `k1`, `k2`, `jaccard_weight`, and
    `device`. All tensors are on the CPU, unless it declares `device`.

    Example:
        >>> def rerank_by_cosine(query, gallery):
        ...     return 1 - query @ gallery.T
    """

    def __call__(self, query: Tensor, gallery: Tensor, /) -> Array:
        """Return distances (Q, G) as an array, a tensor or a `Ranking`, for unit features (Q, D) and (G, D)."""


def register_reranker(name: str, function: Reranker, *, needs_cameras: bool = False, needs_masks: bool = False) -> None:
    """Make a re-ranker available by `name` in `rerank`, `--rerank` and `test.rerank`.

    Args:
        name: The method's name.
        function: A [`Reranker`][tlreid_ext.Reranker].
        needs_cameras: Whether it requires camera ids. Without them, it is an error and `--rerank all` skips it.
        needs_masks: The same for the features of the masked images.

    Raises:
        UserError: If `name` belongs to a built-in method.

    Example:
        >>> import tlreid_ext
        >>> tlreid_ext.register_reranker("cosine", lambda query, gallery: 1 - query @ gallery.T)
        >>> tlreid_ext.rerank([[1, 0]], [[0, 1], [1, 0]], method="cosine").top(1)[1].tolist()
        [[1]]
    """
    if name in _RESERVED_NAMES:
        raise UserError(f"the method name {name!r} is built in; register the re-ranker under another name")
    parameters = inspect.signature(function).parameters
    keywords = None if any(value.kind is value.VAR_KEYWORD for value in parameters.values()) else set(parameters)
    uses_cameras = needs_cameras or keywords is None or bool(keywords & {"query_cams", "gallery_cams"})
    uses_masks = needs_masks or keywords is None or bool(keywords & {"query_masked", "gallery_masked"})
    run = partial(_run_registered, name, function, keywords)
    METHODS[name] = Method(run, uses_cameras, uses_masks, needs_cameras, needs_masks)


def _run_registered(name: str, function: Any, keywords: set[str] | None, inputs: RerankInputs) -> Ranking:
    """`keywords` are those that `function` declares, or None if it accepts any."""
    device = inputs.device if keywords and "device" in keywords else "cpu"
    options = {"k1": inputs.k1, "k2": inputs.k2, "jaccard_weight": inputs.jaccard_weight, "device": device}
    for suffix, tensor in (("cams", inputs.cameras), ("masked", inputs.views[1] if inputs.views[1:] else None)):
        if tensor is not None:
            options[f"query_{suffix}"], options[f"gallery_{suffix}"] = tensor.to(device).split(list(inputs.shape))
    options = {key: value for key, value in options.items() if value is not None and key in (keywords or options)}
    result = function(*inputs.views[0].to(device).split(list(inputs.shape)), **options)
    if not isinstance(result, Ranking):
        distances = convert_to_matrix(f"the result of {name}", result)
        if distances.amax().isnan():
            raise UserError(f"the re-ranker {name} returned NaN")
        result = Ranking.from_matrix(distances)
    if result.shape != inputs.shape:
        raise UserError(f"the re-ranker {name} must return shape {inputs.shape}, got {result.shape}")
    return result


def rerank(
    query: Array,
    gallery: Array,
    method: str = "k-reciprocal",
    *,
    query_masked: Array = None,
    gallery_masked: Array = None,
    query_cams: Array = None,
    gallery_cams: Array = None,
    k1: int | None = None,
    k2: int | None = None,
    jaccard_weight: float = JACCARD_WEIGHT,
    fused_original: bool = False,
    ridge: float | None = None,
    deviation_count: float | None = None,
    device: Device = None,
    memory_mb: float | None = None,
    neighbor_search: str = "exact",
    distributed: bool = False,
) -> Ranking:
    """Rank the gallery for each query. All features are L2-normalized first.

    Args:
        query: Features (Q, D), as an array or a tensor.
        gallery: Features (G, D).
        method: "none" (squared Euclidean distance), "k-reciprocal", "ca-jaccard" (requires cameras), "gcr" (uses
            cameras if they are given), "fast-gcr", "bar" (requires masked features), "bar-plus" (uses both if they are
            given), or a name from `register_reranker`.
        query_masked: Features (Q, D) of the query images without their background.
        gallery_masked: The same for the gallery, shape (G, D).
        query_cams: Camera ids (Q,), as numbers or text.
        gallery_cams: Camera ids (G,).
        k1: The size of the reciprocal neighborhoods. The default is 20, and 15 for "gcr"; "bar-plus" estimates it.
        k2: The number of neighbors whose encodings are averaged. The default is 6, and 0.3 `k1` for "bar-plus". For
            "gcr" it is the length of the cross-camera lists, 3 by default.
        jaccard_weight: Lambda in eq. 17, which is 1 minus torchreid's `lambda_value`.
        fused_original: Whether "bar" takes the original distance of eq. 17 from the fused features.
        ridge: The regularization of the camera projections of "gcr". The default is its authors' 0.06.
        deviation_count: How many standard deviations above an image's mean similarity "fast-gcr" requires of a
            link. The default is log2(Q + G) / 2 - 2, and at least 2.
        device: The default is the GPU that holds `query`, else the first usable GPU, else the CPU.
        memory_mb: The memory for temporary blocks, in addition to what grows linearly with Q + G.
        neighbor_search: "exact", or "approximate" for large galleries, which requires FAISS and logs its recall.
        distributed: Whether the ranks of the process group share the work. Each must make the same calls with the
            same arguments, here and on the result.

    Returns:
        The distances (Q, G), which are computed block by block when they are read.

    Raises:
        UserError: If a shape or setting is invalid, a feature is not finite, or `method` lacks an input.

    Example:
        >>> import numpy as np, tlreid_ext
        >>> features = np.random.default_rng(0).normal(size=(50, 16))
        >>> tlreid_ext.rerank(features[:10], features[10:], method="bar-plus")
        Ranking(10 queries x 40 gallery images)
    """
    if method not in METHODS:
        raise make_unknown_name_error("re-ranking method", method, METHODS)
    spec = METHODS[method]
    check_settings(k1, k2, jaccard_weight)
    if ridge is not None and not 1e-4 <= ridge <= 1e4:
        raise UserError(f"ridge must be from 0.0001 to 10,000, got {ridge!r}")
    if deviation_count is not None and not 0 < deviation_count <= 100:
        raise UserError(f"deviation_count must be above 0 and at most 100, got {deviation_count!r}")
    query, gallery = convert_to_matrix("query", query), convert_to_matrix("gallery", gallery)
    shape = len(query), len(gallery)
    device = resolve_device(query.device if device is None and query.is_cuda else device)
    search = SearchSettings.from_options(device, memory_mb, neighbor_search, distributed)
    if spec.needs_cameras and query_cams is None and gallery_cams is None:
        raise UserError(f"{method} needs query_cams and gallery_cams; without cameras use bar-plus or k-reciprocal")
    cameras = encode_cameras(query_cams, gallery_cams, shape) if spec.uses_cameras else None
    if cameras is None and spec.needs_cameras and method not in _RESERVED_NAMES:
        raise UserError(f"{method} needs several cameras, but query_cams and gallery_cams name only one")
    views = [stack_normalized(device, query=query, gallery=gallery)]
    if spec.needs_masks or (spec.uses_masks and not (query_masked is None and gallery_masked is None)):
        if query_masked is None or gallery_masked is None:
            raise UserError("give both query_masked and gallery_masked, the features of the images without background")
        masked = {"query_masked": query_masked, "gallery_masked": gallery_masked}
        masked = {name: convert_to_matrix(name, values) for name, values in masked.items()}
        if (row_counts := tuple(map(len, masked.values()))) != shape:
            raise UserError(
                "the masked features have {:,} and {:,} rows; expected {:,} and {:,}".format(*row_counts, *shape)
            )
        views.append(stack_normalized(device, **masked))
    cameras = None if cameras is None else cameras.to(device)
    inputs = RerankInputs(
        views, cameras, shape, k1, k2, jaccard_weight, fused_original, device, search, ridge, deviation_count
    )
    del views  # so that a method can free the features after transforming them
    return spec.function(inputs)

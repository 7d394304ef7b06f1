"""The commands `embed`, `index`, `search` and `remove`."""

from argparse import Namespace
from pathlib import Path

from ..data.images import UnreadableImageError, log_skipped, read_image
from ..data.reader import is_image_file, read_images
from ..embedding.embedder import Embedder, EmbeddingResult
from ..embedding.feature_file import write_features
from ..errors import UserError, format_truncated_list
from ..gallery.indexing import index_images
from ..gallery.result import Match, SearchResult
from ..gallery.search import Gallery
from ..masks.store import MaskStore
from ..utils.distributed import get_rank, run_on_rank_zero
from ..utils.files import check_writable, write_json
from ..utils.log import logger
from .options import load_trained_embedder


def embed_images(options: Namespace) -> None:
    paths = read_images(options.images, options.path_pattern, [options.masks]).paths
    check_writable(options.out)
    embedder = load_trained_embedder(options)
    embedder.optimize()  # with the graph in the cache, the next command starts in half the time
    embeddings = _embed_readable_images(embedder, paths, options.masks)
    run_on_rank_zero(lambda: write_features(options.out, embeddings, embedder.model.fingerprint))
    logger.info("Wrote {:,} features of width {} to {}".format(*embeddings.features.shape, options.out))


def index_gallery(options: Namespace) -> None:
    records = read_images(options.images, options.path_pattern, [options.masks]).records
    embedder = load_trained_embedder(options)
    # An automatic reduced precision pays off for many images, but float32 starts a search faster on any device.
    query_precision = "fp32" if options.precision == "auto" else options.precision
    report = index_images(options.images, records, options.out, embedder, options.masks, query_precision)
    log_skipped(report.skipped)
    report.log_unavailable()
    logger.info(
        f"{options.out} holds {report.image_count:,} images: {report.embedded_count:,} embedded now, "
        f"{report.removed_count:,} forgotten."
    )


def remove_images(options: Namespace) -> None:
    gallery = Gallery(options.gallery)
    removed_count = run_on_rank_zero(lambda: gallery.remove(*options.targets))
    logger.info(f"Removed {removed_count:,} image(s); {options.gallery} holds {len(gallery):,}.")


def search_gallery(options: Namespace) -> None:
    image_sets = [read_images(query, options.path_pattern, [options.masks]) for query in options.queries]
    paths = [path for image_set in image_sets for path in image_set.paths]
    for path in filter(None, (options.json, options.html)):
        check_writable(path)
    gallery = Gallery(options.gallery, device=options.device, precision=options.precision)
    gallery.check_rerank_method(options.rerank, options.masks)
    logger.info(gallery.embedder.format_settings())
    for query in filter(is_image_file, options.queries):
        read_image(query)  # only the images of a directory may be skipped
    gallery.embedder.optimize()  # if the cache lacks the model's graph, the next search starts faster
    embeddings = _embed_readable_images(gallery.embedder, paths, options.masks if options.rerank == "bar" else None)
    listed_cameras = {record.path: record.camera for image_set in image_sets for record in image_set.records}
    cameras = [options.camera or listed_cameras[path] for path in embeddings.paths]

    def search_with(method: str) -> list[SearchResult]:
        return gallery.search_features(
            embeddings.features, options.top_k, method, embeddings.masked, camera=cameras, combine=options.combine
        )

    results = search_with(options.rerank)
    queries = embeddings.paths[: len(results)]  # a combined query is named after its first image
    if options.json and get_rank() == 0:
        write_json(options.json, [_serialize_result(*pair) for pair in zip(queries, results, strict=True)])
    if options.html and get_rank() == 0:
        from ..report.provenance import Provenance
        from ..report.search import write_search_page

        write_search_page(
            options.html,
            queries,
            {"none": results if options.rerank == "none" else search_with("none"), options.rerank: results},
            gallery=options.gallery,
            gallery_size=len(gallery),
            model=gallery.embedder.model,
            query_cameras=[camera or None for camera in cameras[: len(queries)]],
            provenance=Provenance(options.command_line),
        )
    logger.info(_format_decision(results[0]))
    for query, result in zip(queries, results, strict=True):
        logger.info(_format_result(query, result))


def _embed_readable_images(embedder: Embedder, paths: list[Path], mask_directory: Path | None) -> EmbeddingResult:
    skipped: list[UnreadableImageError] = []
    masks = MaskStore.locate(mask_directory, paths) if mask_directory else None
    embeddings = embedder.embed_files(
        masks.check_readable(paths, skipped) if masks else paths, masks, skip_unreadable=True
    )
    skipped += embeddings.skipped
    if not embeddings.paths:
        raise UserError(format_truncated_list(skipped, 2))
    log_skipped(skipped)
    return embeddings


def _serialize_result(query: Path, result: SearchResult) -> dict[str, object]:
    def serialize_match(match: Match) -> dict[str, object]:
        decision = {} if match.same_person is None else {"same_person": match.same_person}
        labels = {"identity": match.identity, "camera": match.camera, "track": match.track, "changed": match.changed}
        return {"path": match.path and str(match.path), "distance": match.distance, **decision, **labels}

    matches = [serialize_match(match) for match in result.matches]
    rejected = {"no_match": True, "nearest": list(map(serialize_match, result.nearest))} if result.no_match else {}
    return {"query": str(query), "matches": matches, **rejected, "identity": result.identity, "note": result.note}


def _format_decision(result: SearchResult) -> str:
    has_decision = any(match.same_person is not None for match in result.nearest)
    return f"Decisions use the {result.note}." if has_decision else f"There are no decisions, because {result.note}."


def _format_match(match: Match) -> str:
    identity = f"  [{match.identity}]" if match.identity else ""
    return f"{match.path or '(no file)'}{identity}" + "  (changed since indexing)" * match.changed


def _format_result(query: Path, result: SearchResult) -> str:
    if not result.nearest:
        return f"{query}: no match"
    if result.no_match:
        nearest = result.nearest[0]
        return f"{query}: no match (the nearest is {_format_match(nearest)} at {nearest.distance:.3f})"
    lines = (
        f"{rank:4}  {match.distance:.3f}  {_format_match(match)}" + "  same person" * bool(match.same_person)
        for rank, match in enumerate(result.matches, 1)
    )
    return "\n".join([str(query), *lines])

"""The commands `cluster` and `adapt`."""

from argparse import Namespace

from ..data.cluster_list import write_cluster_list
from ..data.images import log_skipped
from ..data.reader import read_images
from ..data.records import JUNK_IDENTITY, Record
from ..embedding.trained_model import TrainedModel
from ..errors import UserError
from ..ranking.clustering import UNASSIGNED, Clusters
from ..utils.distributed import get_rank
from ..utils.log import logger
from .options import load_trained_embedder


def _read_records(options: Namespace) -> list[Record]:
    """Return one record for each image, even if it is listed in several splits."""
    return list({record.path: record for record in read_images(options.images, options.path_pattern).records}.values())


def cluster_images(options: Namespace) -> None:
    records, embedder = _read_records(options), load_trained_embedder(options)
    embedded = embedder.embed_files([record.path for record in records], skip_unreadable=True)
    log_skipped(embedded.skipped)
    if not embedded.paths:
        raise UserError(f"none of the images in {options.images} is readable")
    if get_rank() != 0:
        return
    readable_paths = set(embedded.paths)
    records = [record for record in records if record.path in readable_paths]
    clusters = Clusters.from_records(embedded.features, records, embedder.device, options.neighbor_search)
    # A letter keeps a spreadsheet from reformatting the names, and the padding sorts them.
    digit_count = len(str(clusters.count))
    records = [
        record._replace(identity=JUNK_IDENTITY if label == UNASSIGNED else f"p{label + 1:0{digit_count}}")
        for record, label in zip(records, clusters.labels.tolist(), strict=True)
    ]
    write_cluster_list(options.out, records, clusters.typicalities.tolist())
    logger.info(f"{clusters.count:,} clusters, and {clusters.unassigned_count:,} unassigned images with identity -1.")
    logger.info(f"Wrote {options.out}")
    if options.html:
        from ..report.clusters import write_cluster_page
        from ..report.provenance import Provenance

        provenance, confidences = Provenance(options.command_line, [options.weights]), clusters.compute_confidences()
        write_cluster_page(
            options.html, records, clusters.labels, confidences, clusters.typicalities, options.images, provenance
        )
        logger.info(f"Wrote {options.html}")


def adapt_weights(options: Namespace) -> None:
    from ..training.adaptation.run import AdaptationOptions, adapt_model

    records = _read_records(options)
    model = TrainedModel.load(options.weights, options.model, options.flip, options.input_size)
    settings = AdaptationOptions(options.max_minutes, options.steps, options.seed, options.device, options.precision)
    adapt_model(model, records, options.out, settings)

"""The commands `calibrate` and `compare`."""

from argparse import Namespace
from dataclasses import asdict, replace

import numpy as np

from ..config import Config
from ..data.images import read_image
from ..data.reader import read_images
from ..data.records import Splits
from ..data.splits import sample_queries
from ..embedding.embedder import Embedder
from ..embedding.trained_model import TrainedModel, store_calibration
from ..errors import UserError
from ..evaluation.leakage import find_training_identities
from ..evaluation.scoring import evaluate_model
from ..evaluation.settings import EvaluationSettings
from ..gallery.search import Gallery
from ..ranking.calibration import Calibration, PairCounts, check_rate
from ..utils.distributed import run_on_rank_zero
from ..utils.files import check_writable
from ..utils.log import logger
from .evaluation import format_tpr_at_fpr
from .options import build_config, load_configured_embedder, load_trained_embedder


def calibrate_threshold(options: Namespace) -> None:
    check_rate(options.false_match_rate)
    has_weights = options.weights is not None
    if options.gallery and (has_weights or options.root or options.sources or options.targets or options.out):
        raise UserError("--gallery uses the gallery's own model and identities; leave out --weights, --root and --out")
    if options.gallery:
        note = run_on_rank_zero(lambda: Gallery(options.gallery).calibrate(options.false_match_rate))
        logger.info(f"Calibrated {options.gallery}: {note}.")
    elif has_weights:
        _calibrate_model(options)
    else:
        raise UserError("give --weights and labeled images as --root, or a --gallery that has identities")


def _calibrate_model(options: Namespace) -> None:
    from ..torchreid_adapter.sources import load_targets

    config = build_config(options)
    embedder = load_configured_embedder(options, config)
    targets = load_targets(config)
    if len(targets) > 1:
        raise UserError(f"calibrate on one data set, not {len(targets)}")
    if not (options.out or embedder.model.knows_preprocessing):
        raise UserError(f"{options.weights} is not a tlreid checkpoint; name the calibrated copy with --out")
    check_writable(output_path := options.out or options.weights)
    settings = EvaluationSettings(allow_training_identities=config.test.allow_training_identities)
    splits = _add_unseen_training_identities(config, targets[0], embedder.model)

    def measure_calibration(embedder: Embedder) -> tuple[PairCounts, Calibration]:
        counts = evaluate_model(embedder, splits, settings).count_pairs()
        return counts, counts.calibrate(options.false_match_rate)

    counts, calibration = measure_calibration(embedder)
    model = replace(embedder.model, calibration=calibration)
    if options.flip is not None:
        # The flip setting is part of the fingerprint that galleries check, so the checkpoint keeps its own.
        own_flip = TrainedModel.load(options.weights, options.model, None, options.input_size).flip
        if own_flip != model.flip:
            model = replace(model, flip=own_flip)
            own_embedder = Embedder(model, device=embedder.device, precision=options.precision, cache=embedder.cache)
            model.calibration = replace(measure_calibration(own_embedder)[1], other_flip=asdict(calibration))
    run_on_rank_zero(lambda: store_calibration(model, options.weights, output_path))
    threshold = calibration.get_threshold()
    tpr, fpr = counts.get_rates_at(threshold)
    logger.info(f"Threshold {threshold:.4f}: {tpr:.1%} true matches at {fpr:.2%} false matches. Saved {output_path}")
    logger.info(format_tpr_at_fpr(counts.compute_tpr_at_fpr()))
    max_count = calibration.find_max_gallery_size()
    reach = f"galleries of up to {max_count:,} people" if max_count else "no gallery yet"
    logger.info(f"These {calibration.person_count:,} people support match decisions in {reach}.")


def _add_unseen_training_identities(config: Config, splits: Splits, model: TrainedModel) -> Splits:
    """If the data has no splits of its own, test on every person that `model` was not trained on."""
    from ..torchreid_adapter.sources import SourceSettings, find_dataset_path

    settings = SourceSettings.from_config(config)
    if not (splits.has_sampled_queries and splits.train) or settings.validation_count or settings.combine_all:
        return splits
    path = find_dataset_path((config.data.targets or config.data.sources)[0], settings.root)
    if not path or any(read_images(path, settings.path_pattern, [settings.masks], log_summary=False).split_names):
        return splits
    record = model.training_record
    seen = set(find_training_identities(record, Splits(splits.name, [], [], splits.train)) if record else ())
    query, gallery = sample_queries([image for image in splits.train if image.identity not in seen], settings.split_id)
    return replace(splits, train=[], query=splits.query + query, gallery=splits.gallery + gallery)


def compare_images(options: Namespace) -> None:
    images = [read_image(path) for path in (options.first, options.second)]
    embedder = load_trained_embedder(options)
    embedder.optimize()  # with the graph in the cache, the next command starts in half the time
    similarity = float(np.clip(np.dot(*embedder(images)), -1, 1))
    distance, calibration = 2 - 2 * similarity, embedder.model.calibration
    logger.info(f"similarity {similarity:.4f}  distance {distance:.4f}")
    if calibration is None:
        logger.info("No verdict until the model has a threshold; see `tlreid calibrate`.")
    else:
        threshold, percentage = calibration.get_threshold(), 100 * calibration.false_match_rate
        decision = "same person" if distance <= threshold else "different people"
        logger.info(f"{decision} (threshold {threshold:.4f}, for {percentage:g}% false matches)")

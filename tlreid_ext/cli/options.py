"""Building the config and the embedder from parsed options."""

import re
from argparse import Namespace
from pathlib import Path

from ..config import Config, load_config
from ..embedding.embedder import Embedder
from ..embedding.trained_model import UNTRAINED_MODEL_NOTE
from ..errors import UserError
from ..model.preprocessing import Preprocessing
from ..utils.log import logger
from ..utils.weights import is_onnx_file, is_remote

_CONFIG_KEY = re.compile(
    r"(model|loss)(\.[\w.]+)?|(data|train|test|sampler|sgd|adam|rmsprop|video|cuhk03|market1501)\.(?!csv$|tsv$|txt$)[\w.]+"
)


def build_config(options: Namespace) -> Config:
    from ..torchreid_adapter.sources import is_dataset_path

    config, pairs = load_config(options.config_file), list(options.pairs)
    for name in ("sources", "targets", "transforms"):
        values = getattr(options, name, None) or []
        # argparse gives a list option the KEY VALUE pairs that follow it.
        end = next((index for index, value in enumerate(values) if _CONFIG_KEY.fullmatch(value)), len(values))
        pairs += values[end:]
        if values[:end]:
            config.data[name] = values[:end]
    if options.root:
        if options.root.suffix.lower() == ".csv" and not options.root.exists():
            raise UserError(f"{options.root} does not exist")
        config.data.root = str(options.root)
        # Sources other than the default may be data sets under the root, which have deeply nested images too.
        max_depth = 6 if config.data.sources == load_config().data.sources else 2
        if not (options.sources or options.targets) and is_dataset_path(options.root, max_depth):
            config.data.sources, config.data.targets = [str(options.root.absolute())], []
    if options.path_pattern:
        config.data.path_pattern = options.path_pattern
    if options.masks:
        config.data.masks = str(options.masks)
    if options.allow_training_identities:
        config.test.allow_training_identities = True
    config.merge_from_list(pairs)
    return config


def _check_calibration_output(weights: Path, out: Path | None) -> None:
    """A calibration is stored in a checkpoint, so it cannot update a download or an ONNX file in place."""
    if out.suffix == ".onnx" if out else is_remote(weights) or is_onnx_file(weights):
        raise UserError(f"{out or weights} cannot store a calibration; name a checkpoint with --out FILE.pth")


def load_embedder(options: Namespace, *, log_settings: bool = True) -> Embedder:
    if options.command == "calibrate" and options.weights:
        _check_calibration_output(options.weights, options.out)
    model = options.weights, options.model, options.flip, options.input_size
    embedder = Embedder.load(*model, cache=not options.no_cache, device=options.device, precision=options.precision)
    if log_settings:
        logger.info(embedder.format_settings())
    return embedder


def load_trained_embedder(options: Namespace) -> Embedder:
    """Call `load_embedder`, and log a note if the model has not been trained for Re-ID."""
    embedder = load_embedder(options)
    if not embedder.model.was_trained:
        logger.info(UNTRAINED_MODEL_NOTE)
    return embedder


def load_configured_embedder(options: Namespace, config: Config) -> Embedder:
    """Call `load_embedder`, with the values in `config` for the options that are not given."""
    if options.model is None and (config.is_set_by_user("model.name") or config.is_set_by_recipe("model.name")):
        options.model = config.model.name
    if options.flip is None and config.test.flip != "auto":
        options.flip = config.test.flip
    if options.precision == "auto":
        options.precision = config.test.precision
    embedder, data = load_embedder(options, log_settings=False), config.data
    if record := embedder.model.training_record:
        config.adopt_split_settings(record.split)
    if not embedder.model.knows_preprocessing:
        size = options.input_size or (data.height, data.width)
        size = size if any(size) else embedder.model.preprocessing.size
        embedder.model.preprocessing = Preprocessing(size, data.norm_mean, data.norm_std)
        embedder.model.check_input_size()
    elif data.height and (data.height, data.width) != embedder.model.preprocessing.size:
        logger.info("Using the size that the model was trained at, {} x {}.".format(*embedder.model.preprocessing.size))
    logger.info(embedder.format_settings())
    return embedder

"""From a config to a model, an engine and a training run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ..config import Config, load_default_config
from ..embedding.trained_model import build_network
from ..errors import UserError, make_unknown_name_error
from ..evaluation.settings import EvaluationSettings
from ..model.backbone import ARCHITECTURES, load_swin
from ..model.checkpoint import read_model_metadata
from ..model.losses import LOSSES, InstanceLoss, TwoFoldLoss
from ..model.network import TLTransNet
from ..model.preprocessing import Preprocessing
from ..model.resizing import copy_resized_weights, is_resized_architecture
from ..torchreid_adapter.loading import load_pretrained_weights
from ..torchreid_adapter.models import get_input_size
from ..torchreid_adapter.signatures import find_stock_models
from ..torchreid_adapter.sources import SourceSettings, load_source
from ..utils.device import Device, preserve_random_state, resolve_device, seed_generators
from ..utils.files import compute_sha256
from ..utils.log import logger
from ..utils.serialization import get_state_dict, load_state_strictly, read_checkpoint
from ..utils.weights import resolve_checkpoint
from .criterion import Criterion, StockLoss
from .data import TrainingData, is_identity_sampler
from .engine import TwoFoldEngine
from .optimizer import build_optimizer, build_scheduler

_LOSS_NAMES = "softmax", "triplet", *LOSSES
_IMAGENET_HEAD_PREFIXES = "fc.", "classifier.", "last_linear."


def resolve_config(config: Config) -> None:
    """Check `config`, and fill in the keys that follow from the model or from the initial checkpoint."""
    EvaluationSettings.from_config(config)
    if bool(config.data.height) != bool(config.data.width):
        raise UserError("set both data.height and data.width, or neither")
    if config.model.load_weights:
        config.model.load_weights = str(resolve_checkpoint(config.model.load_weights))
    path = config.model.resume or config.model.load_weights
    if config.test.evaluate and not path:
        raise UserError("test.evaluate without model.load_weights would score a model that was never trained for Re-ID")
    checkpoint = read_checkpoint(path) if path else {}
    metadata = read_model_metadata(checkpoint, path)
    if path and metadata.name is None and not config.is_set_by_user("model.name"):
        names = find_stock_models(get_state_dict(checkpoint))
        metadata = replace(metadata, name=names[0]) if len(names) == 1 else metadata
    if metadata.name and _resizes_checkpoint(config, metadata.name):
        metadata = replace(metadata, preprocessing=None)
    elif metadata.name not in (None, config.model.name):
        if config.is_set_by_user("model.name"):
            raise UserError(f"{path} holds a {metadata.name}, but model.name is {config.model.name}; leave it unset")
        config.model.name = metadata.name
        logger.info(f"The model is {config.model.name}, as in {path}.")
    if config.test.evaluate and metadata.training_record:
        config.adopt_split_settings(metadata.training_record.split)
    if not config.data.height:
        size = metadata.preprocessing.size if metadata.preprocessing else get_input_size(config.model.name)
        config.data.height, config.data.width = size
    if config.model.name not in ARCHITECTURES:
        _reset_swin_settings(config)


def _resizes_checkpoint(config: Config, stored_name: str) -> bool:
    """Return whether `config` fine-tunes a `stored_name` checkpoint as the same model at another input size."""
    model = config.model
    is_fine_tuning = not (model.resume or config.test.evaluate)
    requests_other_model = config.is_set_by_user("model.name") and model.name != stored_name
    return is_fine_tuning and requests_other_model and is_resized_architecture(stored_name, model.name)


def _reset_swin_settings(config: Config) -> None:
    """Reset the keys of a shipped recipe that only a tl_transnet model has, so that it can train any other."""
    defaults = load_default_config()
    keys = [
        key
        for key in ("train.frozen_stages", "train.drop_path", "train.new_layers", "loss.class_margin")
        if config.get_value(key) != defaults.get_value(key) and config.is_set_by_recipe(key)
    ]
    for key in keys:
        config.set_value(key, defaults.get_value(key))
    if keys:
        logger.info(
            f"{config.model.name} is not a tl_transnet model, so these keys have their defaults: {', '.join(keys)}."
        )


def _load_training_data(config: Config) -> TrainingData:
    data = config.data
    if data.type != "image" or data.k_tfm != 1 or data.load_train_targets:
        raise UserError("video data, data.k_tfm and data.load_train_targets require a stock engine; use `tlreid run`")
    if not data.sources:
        raise UserError("data.sources is empty; name a data set with -s")
    settings = SourceSettings.from_config(config)
    datasets = {name: load_source(name, settings) for name in dict.fromkeys([*data.sources, *data.targets])}
    return TrainingData(
        [datasets[name] for name in data.sources],
        [datasets[name] for name in data.targets or data.sources],
        Preprocessing((data.height, data.width), data.norm_mean, data.norm_std),
        data.transforms,
        config.train.batch_size,
        config.sampler.num_instances,
        is_identity_sampler(config.sampler.train_sampler),
    )


def needs_download(config: Config) -> bool:
    """Return whether the model starts from downloaded ImageNet weights, which any local file replaces."""
    model = config.model
    return model.pretrained and not (model.load_weights or model.resume or model.backbone_weights)


def configure_model(network: nn.Module, config: Config) -> None:
    """Apply `model.dropout` and `model.backbone_weights`."""
    path = config.model.backbone_weights
    if isinstance(network, TLTransNet):
        network.dropout.p = config.model.dropout
        if path:
            load_swin(network.backbone, path)
    elif path:
        _load_imagenet_weights(network, path)


def _load_imagenet_weights(network: nn.Module, path: str) -> None:
    """Load every tensor but ImageNet's classifier. Layers that the file lacks entirely keep their initial weights."""
    state = get_state_dict(read_checkpoint(path))
    state = {key: value for key, value in state.items() if not key.startswith(_IMAGENET_HEAD_PREFIXES)}
    if not state:
        raise UserError(f"{path} holds no backbone weights")
    initial_state, loaded_layers = network.state_dict(), {key.partition(".")[0] for key in state}
    new_state = {key: value for key, value in initial_state.items() if key.partition(".")[0] not in loaded_layers}
    load_state_strictly(network, new_state | state, path)
    new_layers = dict.fromkeys(key.partition(".")[0] for key in new_state)
    logger.info(f"Loaded {path}; these layers are new: {', '.join(new_layers)}")


def _load_initial_weights(network: nn.Module, config: Config) -> None:
    """Load `model.load_weights`, which may hold the same tl_transnet model at another input size."""
    path = config.model.load_weights
    stored_name = read_model_metadata(read_checkpoint(path), path).name or config.model.name
    if isinstance(network, TLTransNet) and _resizes_checkpoint(config, stored_name):
        with preserve_random_state():
            source = TLTransNet(stored_name, network.classifier.out_features, pretrained=False)
        source.classifier = network.classifier  # its seeded weights remain if the checkpoint has other identities
        load_pretrained_weights(source, path)
        network.input.record_training_size((config.data.height, config.data.width))
        copy_resized_weights(source, network)
        logger.info(f"Resized the position biases of {stored_name} to those of {config.model.name}.")
        return
    try:
        load_pretrained_weights(network, path)
    except UserError as error:
        if config.is_set_by_user("model.name") or "does not fit" not in str(error):
            raise
        raise UserError(f"{error}, which is {config.model.name} unless you give --model NAME") from error


def _build_criterion(loss: Any) -> Criterion:
    if loss.name in LOSSES:
        circle = loss.circle.margin, loss.circle.gamma
        return TwoFoldLoss(loss.instance_weight, *circle, loss.label_smoothing, loss.class_margin, name=loss.name)
    if loss.name not in _LOSS_NAMES:
        raise make_unknown_name_error("loss", loss.name, _LOSS_NAMES)
    weights = {"triplet": loss.triplet.weight_t, "softmax": loss.triplet.weight_x}
    instance = InstanceLoss(loss.label_smoothing or (0.1 if loss.softmax.label_smooth else 0.0), loss.class_margin)
    return StockLoss({"softmax": 1.0} if loss.name == "softmax" else weights, instance, loss.triplet.margin)


def build_engine(
    config: Config, data: Any, model: nn.Module, optimizer: Any, scheduler: Any, device: Device = None
) -> TwoFoldEngine:
    backgrounds = {key: config.data[key] for key in ("remove_background", "swap_background")}
    if any(backgrounds.values()) and not config.data.masks:
        logger.info("No masks were given, so this recipe trains without changing backgrounds.")
        backgrounds = {}
    keys = (
        "warmup_epochs",
        "frozen_stages",
        "drop_path",
        "precision",
        "compile",
        "grad_checkpointing",
        "keep_checkpoints",
        "seed",
    )
    return TwoFoldEngine(
        data,
        model,
        optimizer,
        scheduler,
        device=device,
        criterion=_build_criterion(config.loss),
        masks=config.data.masks,
        resume=config.model.resume,
        evaluation=EvaluationSettings.from_config(config),
        flip=None if config.test.flip == "auto" else config.test.flip,
        test_precision=config.test.precision,
        test_after_training=config.test.after_training,
        origin=_identify_initial_weights(config.model),
        split=config.get_split_settings(),
        config_text=config.format_yaml(),
        config_paths=config.get_file_paths(),
        **backgrounds,
        **{key: config.train[key] for key in keys},
    )


def _identify_initial_weights(model: Any) -> str:
    path = model.load_weights or model.backbone_weights
    return compute_sha256(Path(path).expanduser()) if path else "ImageNet" if model.pretrained else "scratch"


def _build_optimizer(model: nn.Module, config: Config) -> Any:
    return build_optimizer(
        model,
        momentum=config.sgd.momentum,
        sgd_dampening=config.sgd.dampening,
        sgd_nesterov=config.sgd.nesterov,
        rmsprop_alpha=config.rmsprop.alpha,
        adam_beta1=config.adam.beta1,
        adam_beta2=config.adam.beta2,
        **{
            key: config.train[key] for key in ("optim", "lr", "weight_decay", "staged_lr", "new_layers", "base_lr_mult")
        },
    )


def train_from_config(config: Config, device: Device = None) -> TwoFoldEngine:
    """Train or resume the run that `config` describes, and evaluate it."""
    resolve_config(config)
    _build_criterion(config.loss)  # raises for an unknown name before the data is read
    data, train = _load_training_data(config), config.train
    with preserve_random_state():
        seed_generators(train.seed)
        model = build_network(config.model.name, data.num_train_pids, config.loss.name, needs_download(config))
    configure_model(model, config)
    if config.model.load_weights:
        _load_initial_weights(model, config)
    optimizer = _build_optimizer(model, config)
    scheduler = build_scheduler(optimizer, train.lr_scheduler, train.stepsize, train.gamma, train.max_epoch)
    engine = build_engine(config, data, model, optimizer, scheduler, resolve_device(device))
    engine.run(
        config.data.save_dir,
        test_only=config.test.evaluate,
        use_metric_cuhk03=config.cuhk03.use_metric_cuhk03,
        **{key: train[key] for key in ("max_epoch", "start_epoch", "print_freq", "fixbase_epoch", "open_layers")},
        **{key: config.test[key] for key in ("start_eval", "eval_freq", "rerank", "ranks", "visrank", "visrank_topk")},
    )
    return engine

"""The torchreid engine that trains with the two-fold loss."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor, nn

from ..embedding.embedder import Embedder
from ..embedding.trained_model import TrainedModel
from ..errors import UserError
from ..evaluation.scoring import Evaluation
from ..evaluation.settings import EvaluationSettings
from ..model.backbone import set_drop_path
from ..model.losses import LOSSES, TwoFoldLoss
from ..model.network import TLTransNet
from ..torchreid_adapter.imports import torchreid
from ..torchreid_adapter.loading import load_training_state
from ..torchreid_adapter.transforms import get_preprocessing
from ..utils.device import Device, find_gpu_problem, format_device, resolve_device, resolve_dtype
from ..utils.distributed import get_world_size, lock_directory_on_rank_zero
from ..utils.files import PathLike
from ..utils.log import logger
from ..utils.serialization import read_checkpoint, unwrap_model
from .criterion import Criterion, Losses, needs_pairs, uses_cosine_logits
from .data import TrainingData
from .optimizer import add_parameters
from .options import RunOptions, TrainingOptions
from .scoring import apply_test_options, check_score_outputs, score_targets
from .step import TrainingStep
from .trainer import Trainer


class TwoFoldEngine(torchreid.engine.Engine):
    """Trains any model that returns `(logits, features)`: ours, or a stock one built with `loss="triplet"`.

    It takes the image list, size, transforms and batch size from `datamanager`, and loads the images itself.

    Args:
        datamanager: A torchreid `ImageDataManager`.
        model: The network, alone or in `DataParallel`, in which case all of its GPUs are used.
        optimizer: Any torch optimizer.
        scheduler: A scheduler that is stepped once an epoch. A cosine schedule is followed step by step.
        use_gpu: False selects the CPU.
        device: The default is the GPU that holds `model`, else the first usable GPU, else the CPU.
        criterion: Any [`Criterion`][tlreid_ext.Criterion]. The default is a `TwoFoldLoss`.
        instance_weight: Of the default criterion.
        margin: Of the default criterion.
        gamma: Of the default criterion.
        **options: The fields of [`TrainingOptions`][tlreid_ext.training.options.TrainingOptions].

    Attributes:
        evaluations: The results of the last call of `test`, one for each target.
        history: The mean losses of the run, at every `print_freq` steps.

    Raises:
        UserError: If an option does not apply to `model`. `run` raises it for unusable data and settings.

    Example:
        >>> import tlreid_ext, torchreid
        >>> tlreid_ext.register()
        >>> data = torchreid.data.ImageDataManager("reid-data", "market1501", height=64, width=32, workers=0)
        >>> model = torchreid.models.build_model("osnet_x0_25", data.num_train_pids, "triplet", pretrained=False)
        >>> engine = tlreid_ext.TwoFoldEngine(data, model, torchreid.optim.build_optimizer(model))
        >>> engine.run(save_dir="log/example", max_epoch=1)
    """

    def __init__(
        self,
        datamanager: Any,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any = None,
        use_gpu: bool = True,
        *,
        device: Device = None,
        criterion: Criterion | None = None,
        instance_weight: float = 0.5,
        margin: float = 0.25,
        gamma: float = 32,
        **options: Any,
    ) -> None:
        super().__init__(datamanager, use_gpu)
        self.options, self.network = TrainingOptions(**options), unwrap_model(model)
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.register_model("model", model, optimizer, scheduler)
        current_device = next(self.network.parameters()).device
        default_device = current_device if current_device.type == "cuda" and get_world_size() == 1 else None
        self.device = resolve_device(device or (default_device if use_gpu else "cpu"))
        if device is None and use_gpu and (problem := find_gpu_problem()):
            logger.warning(f"training on the CPU, because {problem}")
        self.network.to(self.device)
        if criterion is None:
            name = getattr(self.network, "loss", None)
            criterion = TwoFoldLoss(instance_weight, margin, gamma, name=name if name in LOSSES else "circle_instance")
        elif isinstance(criterion, nn.Module):
            add_parameters(optimizer, criterion.to(self.device))
        self.criterion = criterion
        self._configure_network()
        dtype = resolve_dtype(self.options.precision, self.device)
        resolve_dtype(self.options.test_precision, self.device)  # raises now for an unknown name, not after training
        self.step = TrainingStep(self.network, criterion, optimizer, datamanager.num_train_pids, self.device, dtype)
        self.evaluations: list[Evaluation] = []
        self.history: list[dict[str, float]] = []

    def _configure_network(self) -> None:
        network, options, manager = self.network, self.options, self.datamanager
        if isinstance(network, TLTransNet):
            is_resolved = isinstance(manager, TrainingData)
            network.input.fed = manager.preprocessing if is_resolved else get_preprocessing(manager.transform_te)
            network.cosine_logits = uses_cosine_logits(self.criterion)
            set_drop_path(network.backbone, options.drop_path)
            network.backbone.set_grad_checkpointing(options.grad_checkpointing)
        elif any(
            (options.frozen_stages, options.drop_path, options.grad_checkpointing, uses_cosine_logits(self.criterion))
        ):
            raise UserError(
                "train.frozen_stages, train.drop_path, train.grad_checkpointing and loss.class_margin "
                "require a tl_transnet model"
            )

    @cached_property
    def data(self) -> TrainingData:
        manager = self.datamanager
        data = manager if isinstance(manager, TrainingData) else TrainingData.from_manager(manager)
        return replace(data, by_identity=data.by_identity or needs_pairs(self.criterion))

    def train_step(self, images: Tensor, labels: Tensor, masks: Tensor | None = None) -> Losses:
        """Update the model on images (B, 3, H, W), labels (B,) and masks (B, 1, H, W). Return the named losses."""
        if type(self).forward_backward is not TwoFoldEngine.forward_backward:  # torchreid's way to change the step
            return self.forward_backward({"img": images, "pid": labels})  # type: ignore[return-value]
        return self.step(images, labels, masks)

    @override
    def forward_backward(self, data: dict[str, Tensor]) -> dict[str, float]:
        """Update the model on a batch from a torchreid loader, and return the named losses."""
        images, labels = (tensor.to(self.device) for tensor in self.parse_data_for_train(data))
        return {name: float(loss) for name, loss in self.step(images, labels).items()}

    @override
    def run(
        self,
        save_dir: PathLike = "log",
        max_epoch: int = 0,
        start_epoch: int = 0,
        print_freq: int = 10,
        fixbase_epoch: int = 0,
        open_layers: list[str] | str | None = None,
        start_eval: int = 0,
        eval_freq: int = -1,
        test_only: bool = False,
        **test_options: Any,
    ) -> None:
        """Train and evaluate, as torchreid's `Engine.run`. `rerank` may name a method, and applies after training."""
        save_dir, settings = Path(save_dir).expanduser(), self._get_settings(test_options)
        if test_only:
            if resume := self.options.resume:
                load_training_state(read_checkpoint(resume), resume, self.network, None)
            self.test(save_dir=save_dir, **test_options)
            return
        logger.info(
            format_device(self.device, self.step.dtype) + ", input: {} x {}".format(*self.data.preprocessing.size)
        )
        run = RunOptions(
            save_dir, max_epoch, start_epoch, print_freq, fixbase_epoch, open_layers, start_eval, eval_freq
        )
        periodic_options: dict[str, Any] = test_options | {"rerank": False, "visrank": False}
        with lock_directory_on_rank_zero(save_dir):
            if self.options.test_after_training:
                check_score_outputs(save_dir, test_options.get("visrank", False))
            try:
                Trainer(self, run).fit(settings, lambda: self.test(**periodic_options))
            finally:
                self.step.model = self.network
            if self.options.test_after_training:
                self.test(save_dir=save_dir, **test_options)

    @override
    def test(self, save_dir: PathLike = "", visrank: bool = False, visrank_topk: int = 10, **options: Any) -> float:
        """Score every target, and keep the results in `evaluations`. Return the last one's plain Rank-1."""
        embedder = Embedder(self.get_trained_model(), device=self.device, precision=self.options.test_precision)
        settings, top_k = self._get_settings(options), visrank_topk if visrank else 0
        if self.history:  # after training, a leak is reported with the scores and does not discard them
            settings = replace(settings, allow_training_identities=True)
        self.evaluations = score_targets(embedder, self.data.targets, settings, save_dir, top_k)
        for evaluation in self.evaluations if self.writer else ():
            scores = evaluation.scores["none"]
            for name, value in (("mAP", scores.mAP), ("rank1", scores.cmc[0])):
                self.writer.add_scalar(f"Test/{evaluation.splits.name}/{name}", value, self.epoch)
        return float(self.evaluations[-1].scores["none"].cmc[0])

    def _get_settings(self, test_options: dict[str, Any]) -> EvaluationSettings:
        return apply_test_options(
            self.options.evaluation or EvaluationSettings(masks=str(self.options.masks)), **test_options
        )

    def get_trained_model(self) -> TrainedModel:
        """Return the network with the preprocessing that it is trained with."""
        return TrainedModel.from_network(self.network, self.data.preprocessing, self.options.flip)

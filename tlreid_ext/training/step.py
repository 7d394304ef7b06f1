"""One optimization step."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError, get_first_line
from ..model.pooling import compute_foreground_losses
from ..utils.device import create_autocast, is_out_of_memory
from ..utils.distributed import gather_batch
from ..utils.log import logger
from .criterion import Criterion, Losses, compute_losses

_FOREGROUND_WEIGHT = 5.0  # the identity losses are about ten times as large as this cross-entropy
_MEMORY_HINT = (
    "lower train.batch_size or, for a tl_transnet model, set train.grad_checkpointing true, "
    "which needs a third of the memory"
)


class TrainingStep:
    """Forward pass, loss, backward pass and update, in mixed precision. It never waits for the device.

    Attributes:
        model: What is called on the images: `network`, or a parallel wrapper of it.
        use_compiler: Whether `model` runs through `torch.compile`. It becomes False if compiling fails.
    """

    def __init__(
        self,
        network: nn.Module,
        criterion: Criterion,
        optimizer: torch.optim.Optimizer,
        class_count: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.model, self.criterion, self.optimizer = network, criterion, optimizer
        self.class_count, self.device, self.dtype = class_count, device, dtype
        self.returns_features = getattr(network, "loss", None) != "softmax"
        self.scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
        self.use_compiler = False
        self._compiled: tuple[nn.Module, Any] | None = None

    def __call__(self, images: Tensor, labels: Tensor, masks: Tensor | None = None) -> Losses:
        """`images` (b, 3, H, W) are this rank's shard of the batch, and `labels` (B,) are those of the whole batch.

        `masks` (b, 1, H, W), if given, supervise the model's foreground head.
        """
        try:
            losses = self._compute_gradients_compiled(images, labels, masks) if self.use_compiler else None
            losses = losses or self._compute_gradients(self.model, images, labels, masks)
            self._update_weights()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"{self.device} ran out of memory on {len(labels)} images; {_MEMORY_HINT}") from error
        return {name: loss.detach() for name, loss in losses.items()}

    def _compute_gradients_compiled(self, images: Tensor, labels: Tensor, masks: Tensor | None) -> Losses | None:
        """Return None if compiling fails. The backward pass is compiled when it first runs, so it can fail too."""
        try:
            if self._compiled is None or self._compiled[0] is not self.model:
                self._compiled = self.model, torch.compile(self.model)
            return self._compute_gradients(self._compiled[1], images, labels, masks)
        except Exception as error:  # a fault of the model itself is raised again by the eager step
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            logger.warning(f"torch.compile failed ({get_first_line(error)}), so training continues eagerly.")
            self.use_compiler = False
            return None

    def _compute_gradients(self, model: Any, images: Tensor, labels: Tensor, masks: Tensor | None) -> Losses:
        self.optimizer.zero_grad()
        with create_autocast(self.device, self.dtype):
            outputs, foreground = (model(images), None) if masks is None else model(images, return_foreground=True)
        has_features = self.returns_features and isinstance(outputs, tuple | list)
        logits, features = outputs if has_features else (outputs, list[Tensor]())
        if not has_features and getattr(self.criterion, "needs_pairs", False):
            raise UserError(
                "the model returns logits alone; build ours with loss='circle_instance', stock ones with loss='triplet'"
            )
        # Some stock models have several classifiers or embeddings. Like torchreid, take the mean of their losses.
        heads, embeddings = (
            [gather_batch(part.float()) for part in ([output] if isinstance(output, Tensor) else output)]
            for output in (logits, features)
        )
        if heads[0].shape[1] < self.class_count:
            raise UserError(
                f"the model has {heads[0].shape[1]} classes, but the data has {self.class_count} identities"
            )
        embedding = torch.cat(embeddings, dim=1) if embeddings else None
        head_losses = [compute_losses(self.criterion, head, embedding, labels) for head in heads]
        losses = {name: torch.stack([terms[name] for terms in head_losses]).mean() for name in head_losses[0]}
        if masks is not None and foreground is not None:
            losses["foreground"] = gather_batch(compute_foreground_losses(foreground, masks)).mean()
            losses["loss"] = losses["loss"] + _FOREGROUND_WEIGHT * losses["foreground"]
        if not losses["loss"].requires_grad:
            raise UserError("the loss depends on no trainable parameter; check train.open_layers and the criterion")
        self.scaler.scale(losses["loss"]).backward()
        return losses

    def _update_weights(self) -> None:
        if self.scaler.is_enabled():
            # GradScaler.step reads the overflow flag on the host. This zeroes overflowed gradients on the device.
            self.scaler.unscale_(self.optimizer)
            parameters = (parameter for group in self.optimizer.param_groups for parameter in group["params"])
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            has_overflow = ~nn.utils.get_total_norm(gradients).isfinite()
            for gradient in gradients:
                gradient.masked_fill_(has_overflow, 0)
        self.optimizer.step()
        self.scaler.update()

"""Muon (Jordan et al., 2024), which orthogonalizes the momentum of each weight matrix.

torch's own Muon takes no convolutions, and computes in bfloat16, which many CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
_MOMENTUM = 0.8
_RELATIVE_RATE_FACTOR = 3  # an update's norm is this many times the learning rate times the norm of its matrix


def _normalize_matrices(matrices: Tensor) -> Tensor:
    return matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return `matrices` (B, R, C) with their singular vectors, and with all but tiny singular values close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = _normalize_matrices(matrices)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear)
    return matrices


class Muon(torch.optim.AdamW):
    """Muon for linear layers and convolutions, and AdamW for depthwise filters, norms and biases.

    A matrix moves in proportion to its own norm, so one `lr` suits pretrained weights of any scale. `weight_decay`
    applies to the depthwise filters alone. `step` clears the gradients of the matrices.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        matrices, filters, vectors = list[nn.Parameter](), list[nn.Parameter](), list[nn.Parameter]()
        for parameter in parameters:
            (vectors if parameter.ndim < 2 else matrices if min(parameter.shape[:2]) > 1 else filters).append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": matrices},
            {"params": filters},
            {"params": vectors, "weight_decay": 0},
        ]
        super().__init__(groups, lr, weight_decay=weight_decay)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        group, batches = self.param_groups[0], defaultdict(list)
        rate = _RELATIVE_RATE_FACTOR * group["lr"]
        for parameter in group["params"]:
            if parameter.grad is not None:
                batches[len(parameter), parameter[0].numel()].append(parameter)
        for parameters in batches.values():
            updates = orthogonalize_matrices(torch.stack([self._advance_momentum(p).flatten(1) for p in parameters]))
            for parameter, update in zip(parameters, _normalize_matrices(updates), strict=True):
                parameter.addcmul_(update.reshape(parameter.shape), parameter.norm(), value=-rate)
                parameter.grad = None  # so that AdamW skips it
        super().step()

    def _advance_momentum(self, parameter: Any) -> Tensor:
        """Add the gradient of `parameter` to its running mean, and return Nesterov's direction."""
        if not (state := self.state[parameter]):
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(parameter))  # loading requires a step
        return parameter.grad.lerp(state["exp_avg"].lerp_(parameter.grad, 1 - _MOMENTUM), _MOMENTUM)

"""Average pooling of features, for the multi-query and tracklet protocols."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from ..errors import UserError
from .inputs import Array, convert_to_matrix, stack_normalized
from .labels import encode_column

_BLOCK_ROWS = 4096


def pool_features(features: Array, *labels: Array) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Average the L2-normalized features of the rows that agree in all of `labels`.

    Args:
        features: Features (N, D), as an array or a tensor.
        *labels: One or more sequences (N,) of numbers or text. Give identities and cameras for the multi-query
            protocol, and cameras and track ids for the tracklet protocol.

    Returns:
        The unit features (P, D) of the groups, in order of first appearance, and the index (P,) of each group's first
        row, which selects its labels.

    Raises:
        UserError: If there are no labels, a shape is invalid, a label is missing, or a feature is not finite.

    Example:
        >>> import tlreid_ext
        >>> pooled, rows = tlreid_ext.pool_features([[1, 0], [0, 2], [0, 1]], ["Ana", "Ana", "Ben"])
        >>> pooled.astype(float).round(2).tolist(), rows.tolist()
        ([[0.71, 0.71], [0.0, 1.0]], [0, 2])
    """
    if not labels:
        raise UserError("give the labels that define the groups, such as identities and cameras")
    matrix = convert_to_matrix("features", features).cpu()
    codes = np.stack([encode_column(f"labels[{i}]", column, len(matrix)) for i, column in enumerate(labels)], axis=1)
    _, first_rows, groups = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    first_rows, groups = np.unique(first_rows[groups], return_inverse=True)
    sums = torch.zeros(len(first_rows), matrix.shape[1], dtype=torch.float32, device="cpu")
    for start in range(0, len(matrix), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        block = stack_normalized(sums.device, **{f"features[{start}:]" if start else "features": matrix[rows]})
        sums.index_add_(0, torch.from_numpy(groups[rows]), block)
    return F.normalize(sums, dim=1).numpy(), first_rows

"""Which gallery images are true matches of each query, and which are ignored."""

import torch
from torch import Tensor

from .inputs import Array
from .knn.sparse import CSRMatrix
from .labels import JUNK_CODE, encode_cameras, encode_clothes, encode_identities


class GroundTruth:
    """The label codes of Q queries and G gallery images. The arguments are those of `evaluate`.

    A gallery image is ignored if it is junk, or if it has the query's identity and either its camera or its clothes.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        device: torch.device,
        query_ids: Array,
        gallery_ids: Array,
        query_cams: Array = None,
        gallery_cams: Array = None,
        query_clothes: Array = None,
        gallery_clothes: Array = None,
    ) -> None:
        self.shape, self.device = shape, device
        ids = encode_identities(query_ids, gallery_ids, shape).to(device)
        query_codes, self.gallery_ids = ids.split(list(shape))
        unused_code = int(ids.max()) + 1
        self.query_ids = query_codes.masked_fill(query_codes == JUNK_CODE, unused_code)
        cameras = encode_cameras(query_cams, gallery_cams, shape)
        clothes = encode_clothes(query_clothes, gallery_clothes, shape)
        self.has_cameras, self.has_clothes = cameras is not None, clothes is not None
        self._exclusion_codes = [
            codes.to(device).split(list(shape)) for codes in (cameras, clothes) if codes is not None
        ]
        identities, images = self.gallery_ids.sort(stable=True)
        is_person = identities != JUNK_CODE
        self.images_by_identity = CSRMatrix.from_entries(identities[is_person], images[is_person], unused_code + 1)

    def _find_identity_pairs(self, rows: slice | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return, for each pair of one identity, its index in `rows`, its gallery index and whether it is ignored."""
        row, entries = self.images_by_identity.gather_entries(self.query_ids[rows])
        column = self.images_by_identity.columns[entries]
        is_ignored = torch.zeros_like(row, dtype=torch.bool)
        for query_codes, gallery_codes in self._exclusion_codes:
            is_ignored |= query_codes[rows][row] == gallery_codes[column]
        return row, column, is_ignored

    def find_true_matches(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Return the index in `rows`, ascending, and the gallery index of each true match of the queries `rows`."""
        row, column, is_ignored = self._find_identity_pairs(rows)
        return row[~is_ignored], column[~is_ignored]

    def get_ignored_mask(self, rows: slice | Tensor) -> Tensor:
        """Return a mask (q, G) of the gallery images that are neither true nor false matches of the queries `rows`."""
        row, column, is_ignored = self._find_identity_pairs(rows)
        mask = (self.gallery_ids == JUNK_CODE).repeat(len(self.query_ids[rows]), 1)
        mask[row, column] = is_ignored
        return mask

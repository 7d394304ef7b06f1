"""The settings of an evaluation."""

from dataclasses import dataclass
from typing import Any, Self

from ..config import Config
from ..data.records import Splits
from ..errors import UserError, make_unknown_name_error
from ..masks.store import MaskStore
from ..ranking.inputs import check_settings
from ..ranking.methods import METHODS
from ..ranking.metrics import AP_RULES
from .protocols import PROTOCOLS


@dataclass(frozen=True)
class EvaluationSettings:
    rerank: str = "none"  # a method, or "all" for those that the data supports
    masks: str = ""
    k1: int | None = None
    k2: int | None = None
    jaccard_weight: float = 0.7
    fused_original: bool = False
    ap_rule: str = "torchreid"
    cuhk03: bool = False
    ranks: tuple[int, ...] = (1, 5, 10, 20)
    stress: bool = False
    allow_training_identities: bool = False
    protocol: str = "standard"
    has_masked_features: bool = False  # True if the masked view is available without `masks`

    def __post_init__(self) -> None:
        if self.rerank not in (*METHODS, "all"):
            raise make_unknown_name_error("re-ranking method", self.rerank, (*METHODS, "all"))
        if self.ap_rule not in AP_RULES:
            raise make_unknown_name_error("AP rule", self.ap_rule, AP_RULES)
        if self.protocol not in PROTOCOLS:
            raise make_unknown_name_error("protocol", self.protocol, PROTOCOLS)
        check_settings(self.k1, self.k2, self.jaccard_weight)
        needs_masked_view = self.rerank in METHODS and METHODS[self.rerank].needs_masks
        if not self.masks and (self.stress or (needs_masked_view and not self.has_masked_features)):
            raise UserError(
                f"{'the stress test' if self.stress else self.rerank} needs masks; "
                "make them with `tlreid make-masks` and give them as --masks (data.masks)"
            )

    @classmethod
    def from_config(
        cls, config: Config, *, stress: bool = False, protocol: str = "standard", has_masked_features: bool = False
    ) -> Self:
        test = config.test
        return cls(
            resolve_method_name(test.rerank),
            config.data.masks,
            test.k1 or None,
            test.k2 or None,
            test.jaccard_weight,
            test.fused_original,
            test.ap_rule,
            config.cuhk03.use_metric_cuhk03,
            tuple(test.ranks),
            stress,
            test.allow_training_identities,
            protocol,
            has_masked_features,
        )

    def get_scorer_options(self) -> dict[str, Any]:
        return {"max_rank": max([50, *self.ranks]), "ap_rule": self.ap_rule, "cuhk03": self.cuhk03}

    def list_methods(self, splits: Splits) -> list[str]:
        """Return the methods to run. They always include "none", so that a loss is as visible as a gain."""
        possible = [
            name
            for name, method in METHODS.items()
            if (self.masks or self.has_masked_features or not method.needs_masks)
            and (splits.has_cameras or not method.needs_cameras)
        ]
        if self.rerank not in (*possible, "all"):
            raise UserError(
                f"{self.rerank} needs several cameras, which {splits.name} lacks; use bar-plus or k-reciprocal"
            )
        return possible if self.rerank == "all" else list(dict.fromkeys(["none", self.rerank]))

    def uses_masked_view(self, splits: Splits) -> bool:
        return bool(self.masks) and any(METHODS[name].uses_masks for name in self.list_methods(splits))

    def open_masks(self, splits: Splits) -> MaskStore | None:
        """Return the validated masks of the test images, or None if this evaluation uses none."""
        if not (self.uses_masked_view(splits) or self.stress):
            return None
        paths = [record.path for record in splits.test]
        store = MaskStore.locate(self.masks, paths)
        store.check(paths)
        return store


def resolve_method_name(rerank: bool | str) -> str:
    """Return the method that `rerank` names. torchreid's `rerank=True` is k-reciprocal re-ranking."""
    return rerank if isinstance(rerank, str) else "k-reciprocal" if rerank else "none"

"""The config of a fork of torchreid's main.py: its own keys and defaults, with ours added."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..config import Config, iterate_leaves, load_default_config

# The keys that torchreid's own main.py lacks. A stock engine would ignore them.
TRAINING_KEYS = (
    *("data.remove_background", "data.swap_background", "loss.class_margin", "loss.label_smoothing"),
    *("train.warmup_epochs", "train.frozen_stages", "train.precision", "train.compile", "train.grad_checkpointing"),
    "train.drop_path",
)
SCORING_KEYS = (
    *("test.flip", "test.precision", "test.k1", "test.k2", "test.jaccard_weight", "test.fused_original"),
    *("test.ap_rule", "test.after_training"),
)
OTHER_KEYS = "data.masks", "data.validation", "model.backbone_weights", "model.dropout", "train.keep_checkpoints"
# Where a script has these defaults, which are torchreid's, ours apply: the model's size, and the sources as targets.
_STOCK_DEFAULTS = (
    {"data.height": 256, "data.width": 128},
    {"data.sources": ["market1501"], "data.targets": ["market1501"]},
)


class ScriptConfig(Config):
    """Parses the script's own keys as yacs does, since their types and ranges are the script's concern."""

    @classmethod
    def from_defaults(cls, script_defaults: Mapping[str, Any]) -> "ScriptConfig":
        config, our_defaults = cls(load_default_config()), dict(iterate_leaves(load_default_config()))
        defaults = dict(iterate_leaves(script_defaults))
        script_keys = {
            key for key in defaults if key not in our_defaults or key in (*TRAINING_KEYS, *SCORING_KEYS, *OTHER_KEYS)
        }
        for stock in _STOCK_DEFAULTS:
            if stock.items() <= defaults.items():
                defaults |= {key: our_defaults[key] for key in stock}
        for key, value in defaults.items():
            config.set_value(key, value)
        config.__dict__["script_keys"] = script_keys
        return config

    def convert_value(self, key: str, value: Any, current: Any) -> Any:
        if key not in vars(self).get("script_keys", ()):
            return super().convert_value(key, value, current)
        if isinstance(current, str):
            return str(value)
        value = _parse_literal(value)
        return type(current)(value) if {type(current), type(value)} == {list, tuple} else value

    def get_plugin_config(self) -> Config:
        """Return a copy in which a key of the script's that shares a name with one of ours has our default."""
        config, our_defaults = self.clone(), dict(iterate_leaves(load_default_config()))
        for key in vars(self)["script_keys"] & our_defaults.keys():
            config.set_value(key, our_defaults[key])
        return config


def _parse_literal(value: Any) -> Any:
    if isinstance(value, list):
        return [_parse_literal(item) for item in value]
    if isinstance(value, str):
        keywords = {"true": True, "false": False, "null": None}
        with suppress(ValueError, SyntaxError):
            return keywords[value.lower()] if value.lower() in keywords else ast.literal_eval(value)
    return value

"""Settings: torchreid's keys and ours, from YAML files and `KEY VALUE` pairs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from importlib.resources import files
from operator import getitem
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from .errors import UserError, get_first_line, make_unknown_name_error
from .utils.files import PathLike, read_text
from .utils.log import logger

_CONFIG_DIRECTORY = Path(str(files("tlreid_ext.configs") / "defaults.yaml")).parent
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BOOLEAN_OR_STRING_KEYS = {"test.rerank", "test.flip", "train.compile"}
_YAML_HINTS = dict.fromkeys(("escape", "hexadecimal"), "; write Windows paths without double quotes")
_YAML_HINTS["\\t"] = "; indent with spaces, not tabs"
_KEY_ALIASES = {"model": "model.name", "loss": "loss.name"}
_SIGNED_KEYS = {"test.eval_freq", "data.norm_mean", "loss.circle.margin"}
_POSITIVE_KEYS = {
    "train.batch_size",
    "train.print_freq",
    "train.stepsize",
    "sampler.num_instances",
    "test.ranks",
    "test.visrank_topk",
    "test.batch_size",
    "loss.circle.gamma",
}
_FRACTION_KEYS = {
    "model.dropout",
    "train.drop_path",
    "data.remove_background",
    "data.swap_background",
    "loss.instance_weight",
    "loss.label_smoothing",
    "test.jaccard_weight",
}


class _StringLoader(yaml.BaseLoader):
    """Loads every scalar as a string, so that the type of its key determines the conversion.

    YAML's implicit typing reads 3e-4 as a string and 007 as the integer 7.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


class Config(CfgNode):
    """A yacs node, as torchreid's scripts expect, that validates the keys and values that are merged into it."""

    def merge_from_file(self, source: PathLike, _ancestors: Sequence[Path] = ()) -> None:
        """Merge `source`, a path or the name of a shipped recipe, after the file that its `_base_` names."""
        path = find_config(source)
        if path.resolve() in _ancestors:
            raise UserError(f"{path} is its own _base_")
        try:
            content = yaml.load(read_text(path).replace("\xa0", " "), _StringLoader)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or get_first_line(error)
            hint = next((hint for substring, hint in _YAML_HINTS.items() if substring in problem), "")
            raise UserError(f"{path}{f', line {mark.line + 1}' if mark else ''}: {problem}{hint}") from error
        if not isinstance(content, dict):
            raise UserError(f"{path} must contain `key: value` lines")
        self.__dict__.setdefault("file_paths", []).append(path.resolve())
        if base := content.pop("_base_", None):
            base_path = path.parent / str(base).replace("\\", "/")
            self.merge_from_file(base_path if base_path.is_file() else str(base), [*_ancestors, path.resolve()])
        try:
            for key, value in iterate_leaves(content):
                self.assign(key, value, from_recipe=path.resolve().parent == _CONFIG_DIRECTORY.resolve())
        except UserError as error:
            raise UserError(f"{path}: {error}") from error

    def merge_from_list(self, pairs: Sequence[Any]) -> None:
        if len(pairs) % 2:
            raise UserError(f"expected KEY VALUE pairs, got an odd number of arguments: {' '.join(map(str, pairs))}")
        for key, value in zip(pairs[::2], pairs[1::2], strict=True):
            self.assign(key, value)

    def assign(self, key: str, value: Any, *, from_recipe: bool = False) -> None:
        """Set a dotted key, converting `value` to the key's type."""
        if value != "":  # YAML gives an empty string for a section without keys
            key = _KEY_ALIASES.get(key, key)
        values = dict(iterate_leaves(self))
        if key not in values:
            if any(name.startswith(f"{key}.") for name in values):
                if value == "":
                    return
                raise UserError(f"{key} is a section; set one of its keys")
            raise make_unknown_name_error("key", key, values)
        self.set_value(key, self.convert_value(key, value, values[key]))
        self.__dict__.setdefault("origins", {})[key] = "recipe" if from_recipe else "user"

    def convert_value(self, key: str, value: Any, current: Any) -> Any:
        """Return `value` in the type of `current`, the present value of `key`."""
        return _convert_value(key, value, current)

    def is_set_by_user(self, key: str) -> bool:
        """Return whether `key` was set on the command line or in a file other than a shipped recipe."""
        return vars(self).get("origins", {}).get(key) == "user"

    def is_set_by_recipe(self, key: str) -> bool:
        return vars(self).get("origins", {}).get(key) == "recipe"

    def get_split_settings(self) -> dict[str, Any]:
        """Return the keys that select which identities of a data set are trained on, with their values."""
        return {key: self.get_value(key) for key in ("data.split_id", "cuhk03.classic_split", "cuhk03.labeled_images")}

    def adopt_split_settings(self, split: Mapping[str, Any]) -> None:
        """Use the values in `split`, which a checkpoint recorded, for the keys that the user has not set."""
        for key, value in self.get_split_settings().items():
            if split.get(key, value) != value and not self.is_set_by_user(key):
                self.assign(key, split[key])
                logger.info(f"Using {key} {split[key]}, with which the model was trained.")

    def get_file_paths(self) -> tuple[Path, ...]:
        """Return the resolved paths of the files that were merged."""
        return tuple(vars(self).get("file_paths", ()))

    def get_value(self, key: str) -> Any:
        return reduce(getitem, key.split("."), self)

    def set_value(self, key: str, value: Any) -> None:
        """Set a dotted key without converting `value`, even if the key is new or the config is frozen."""
        *sections, last = key.split(".")
        node = self
        for section in sections:
            node = node.setdefault(section, Config())
        node[last] = value

    def format_yaml(self) -> str:
        content = {key: _convert_to_dict(value) for key, value in self.items() if key != "use_gpu"}
        return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def load_default_config() -> Config:
    return Config(yaml.safe_load((_CONFIG_DIRECTORY / "defaults.yaml").read_bytes()))


def load_config(source: PathLike | None = None, pairs: Sequence[Any] = ()) -> Config:
    config = load_default_config()
    if source:
        config.merge_from_file(source)
    config.merge_from_list(pairs)
    return config


def list_shipped_configs() -> list[str]:
    return sorted(path.stem for path in _CONFIG_DIRECTORY.glob("*.yaml") if path.stem != "defaults")


def find_config(source: PathLike) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.parent in (Path(), Path("configs")):
        name = path.name.removesuffix(".yaml")
        if name in list_shipped_configs():
            return _CONFIG_DIRECTORY / f"{name}.yaml"
        raise make_unknown_name_error("config file or shipped recipe", str(source), list_shipped_configs())
    raise UserError(f"no config file at {path}")


def _convert_to_dict(node: Any) -> Any:
    return {key: _convert_to_dict(value) for key, value in node.items()} if isinstance(node, Mapping) else node


def iterate_leaves(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from iterate_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _convert_value(key: str, value: Any, template: Any) -> Any:
    """Return `value` converted to the type of `template`."""
    if isinstance(template, list | tuple):
        if isinstance(value, str) and value[:1] + value[-1:] in ("[]", "()"):
            value = [item.strip().strip("'\"") for item in value[1:-1].split(",") if item.strip()]
        items = value if isinstance(value, list | tuple) else [] if value in ("", "null", "None", "~") else [value]
        return [_convert_value(key, item, template[0] if template else "") for item in items]
    if isinstance(value, list | tuple | Mapping):
        raise UserError(f"{key} takes one value, got {value}")
    text = str(value).strip()
    if isinstance(template, bool) or key in _BOOLEAN_OR_STRING_KEYS:
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        if key == "test.rerank" or (key in _BOOLEAN_OR_STRING_KEYS and text == "auto"):
            return text
        raise UserError(f"{key} must be true or false, got {text!r}")
    if isinstance(template, int | float):
        return _parse_number(key, text, is_integer=isinstance(template, int))
    return "" if text in ("null", "~") else str(value)


def _parse_number(key: str, text: str, is_integer: bool) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (is_integer and not number.is_integer()):
        raise UserError(
            f"{key} must be {'an integer' if is_integer else 'a number with a decimal point'}, got {text!r}"
        )
    if key in _FRACTION_KEYS and not 0 <= number <= 1:
        raise UserError(f"{key} must be between 0 and 1, got {text}")
    if (number < 0 and key not in _SIGNED_KEYS) or (number == 0 and key in _POSITIVE_KEYS):
        raise UserError(f"{key} must be {'positive' if key in _POSITIVE_KEYS else 'non-negative'}, got {text}")
    return int(number) if is_integer else number

"""Labels from a user's path pattern, such as `{identity}/{camera}_{}.png`."""

import os
import re
import unicodedata
from collections.abc import Sequence

import parse

from ..errors import UserError, get_first_line, make_unknown_name_error
from .images import SUFFIXES
from .records import SPLIT_NAMES

FIELDS = ("identity", "camera", "track", "frame", "clothes", "split")


class PathPattern:
    """Matches the last components of a path. No field spans a separator, and the suffix may be omitted."""

    def __init__(self, text: str) -> None:
        self.text = text
        template = unicodedata.normalize("NFC", text).replace("\\", "/").removeprefix("./").strip("/")
        self._depth = template.count("/") + 1
        self._has_suffix = os.path.splitext(template)[1].lower() in {*SUFFIXES, ".{}"}
        try:
            self._parser = parse.compile(re.sub(r"\*+", "{}", template))
            self._parser.parse("")  # the regular expression is compiled on first use
        except (ValueError, KeyError, NotImplementedError) as error:
            raise UserError(f"invalid path pattern {text!r}: {get_first_line(error)}") from error
        self.fields: list[str] = self._parser.named_fields
        for name in self.fields:
            if name not in FIELDS:
                raise make_unknown_name_error("path pattern field", name, FIELDS)
        if not self.fields:
            raise UserError(
                f"the path pattern {text!r} has no named field; write it like '{{identity}}/{{camera}}_{{}}'"
            )

    def match_path(self, parts: Sequence[str]) -> dict[str, str] | None:
        """Return the fields of the path with the components `parts`, or None if it does not match."""
        if len(parts) < self._depth:
            return None
        text = unicodedata.normalize("NFC", "/".join(parts[-self._depth :]))
        result = self._parser.parse(text if self._has_suffix else os.path.splitext(text)[0])
        if result is None:
            return None
        labels = {name: str(value) for name, value in result.named.items()}
        if not labels.get("frame", "0").isdecimal() or labels.get("split", "train").lower() not in SPLIT_NAMES:
            return None
        return labels

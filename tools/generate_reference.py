"""Generate docs/commands.md from the argument parser, and docs/config.md from configs/defaults.yaml."""

import argparse
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import yaml

from tlreid_ext.cli.parser import build_parser

REPOSITORY = Path(__file__).resolve().parents[1]
GENERATED_NOTICE = "<!-- Generated from {source} by `make reference`. Do not edit. -->"
COMMANDS_INTRODUCTION = """# Commands

`tlreid COMMAND --help` prints the same options in a terminal, and `python -m tlreid_ext` is equivalent to `tlreid`.
The scripts `tools/train.py`, `tools/test.py` and `tools/make_masks.py` run `train`, `test` and `make-masks`.
A `KEY VALUE` pair sets a [config key](config.md)."""
CONFIG_INTRODUCTION = """# Config keys

Set a key in a [config file](training.md#configuration), or with a `KEY VALUE` pair at the end of a command. The keys of
torchreid's `scripts/main.py` keep their meaning and, unless the description says otherwise, their default. The column
"Added" marks the keys that only this package has."""


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def format_sentence(text: str) -> str:
    """Return help text with its option names as code, and with no character that Markdown would interpret."""
    text = re.sub(r"[<*]", lambda match: f"&#{ord(match[0])};", text)
    return re.sub(r"(?<![\w`-])--[a-z][\w-]*", r"`\g<0>`", text)


def format_argument(action: argparse.Action) -> tuple[str, str, str]:
    """Return the syntax of an argument, whether it is required, and its description."""
    value = "{" + ",".join(action.choices) + "}" if action.choices else str(action.metavar or action.dest.upper())
    value = " ".join(action.metavar) if isinstance(action.metavar, tuple) else value
    templates = {
        0: "",
        2: "{}",
        "?": "[{}]",
        "*": "[{} ...]",
        "+": "{} ...",
        argparse.REMAINDER: "[{} ...]",
        None: "{}",
    }
    syntax = f"{', '.join(action.option_strings)} {templates[action.nargs].format(value)}".strip()
    is_required = action.required and action.nargs not in ("*", argparse.REMAINDER)
    return f"`{syntax}`", "yes" if is_required else "", format_sentence((action.help or "") % vars(action))


def render_commands_page() -> str:
    """Return the text of docs/commands.md."""
    (subparsers,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    summaries = {name: format_sentence(parser.description) for name, parser in subparsers.choices.items()}
    overview = [(f"[`{name}`](#{name})", summary) for name, summary in summaries.items()]
    parts = [COMMANDS_INTRODUCTION, format_table(("Command", "Purpose"), overview)]
    for name, parser in subparsers.choices.items():
        actions = [action for action in parser._actions if action.dest != "help"]
        actions.sort(key=lambda action: (not action.required, bool(action.option_strings)))
        table = format_table(("Argument", "Required", "Description"), map(format_argument, actions))
        parts += [f"## {name}", f"`tlreid {name}`: {summaries[name]}.", table]
    return "\n\n".join([*parts, GENERATED_NOTICE.format(source="tlreid_ext/cli/arguments/")]) + "\n"


def list_config_rows(node: yaml.MappingNode, lines: Sequence[str], prefix: str) -> Iterator[tuple[str, str, str, str]]:
    """Yield each key under `node` with its default, its end-of-line comment, and whether that starts with "+"."""
    for key, value in node.value:
        if isinstance(value, yaml.MappingNode):
            yield from list_config_rows(value, lines, f"{prefix}{key.value}.")
            continue
        line = lines[value.end_mark.line]
        default = line[value.start_mark.column : value.end_mark.column]
        comment = line[value.end_mark.column :].partition("#")[2].strip()
        description = format_sentence(comment.removeprefix("+").strip())
        yield f"`{prefix}{key.value}`", f"`{default}`", description, "yes" if comment.startswith("+") else ""


def render_config_page() -> str:
    """Return the text of docs/config.md."""
    source = (REPOSITORY / "configs" / "defaults.yaml").read_text("utf-8")
    parts = [CONFIG_INTRODUCTION]
    for key, section in yaml.compose(source, yaml.SafeLoader).value:
        rows = list_config_rows(section, source.splitlines(), f"{key.value}.")
        parts += [f"## {key.value}", format_table(("Key", "Default", "Description", "Added"), rows)]
    return "\n\n".join([*parts, GENERATED_NOTICE.format(source="configs/defaults.yaml")]) + "\n"


def render_pages() -> dict[Path, str]:
    """Return the text of each generated page, by its path."""
    return {
        REPOSITORY / "docs" / "commands.md": render_commands_page(),
        REPOSITORY / "docs" / "config.md": render_config_page(),
    }


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text, "utf-8", newline="\n")

"""The exception for invalid input, and helpers that format its messages."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module


class UserError(ValueError):
    """Raised for invalid input, such as a missing file or an unknown name.

    The message is one line that states the cause and the remedy. The `tlreid` command prints it without a traceback
    and exits with status 1.

    Example:
        >>> import tlreid_ext
        >>> try:
        ...     tlreid_ext.Embedder.load("absent.pth")
        ... except tlreid_ext.UserError as error:
        ...     print(error)
        no weights file at absent.pth
    """


def make_unknown_name_error(kind: str, name: object, known_names: Iterable[str]) -> UserError:
    """Return the error for a `name` that is not in `known_names`, with the closest match as a hint."""
    known_names = list(known_names)
    nearest = get_close_matches(str(name), known_names, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {format_truncated_list(known_names, 12)}"
    return UserError(f"unknown {kind} {name!r}; {hint}")


def format_truncated_list(items: Sequence[object], max_items: int = 3) -> str:
    """Return the first `max_items` items, followed by the count of the others."""
    remainder = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(map(str, items[:max_items])) + remainder


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, truncated to 200 characters."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Convert a failed import of an optional dependency to a `UserError` with the install command."""
    try:
        yield
    # Upstream mmsegmentation rejects an incompatible mmcv with an assertion.
    except (ImportError, AssertionError) as error:
        raise UserError(
            f"{purpose} needs the '{extra}' extra ({get_first_line(error)}); "
            f"in the tlreid_ext clone run: pip install '.[{extra}]'"
        ) from error


def check_opencv() -> None:
    """Raise `UserError` if OpenCV cannot be imported. mmsegmentation installs a build that requires libGL."""
    try:
        import_module("cv2")
    except ImportError as error:
        raise UserError(
            f"OpenCV does not load ({get_first_line(error)}); "
            "run: pip install --force-reinstall --no-deps opencv-python-headless"
        ) from error

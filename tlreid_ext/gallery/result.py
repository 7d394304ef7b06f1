"""The top-k matches of a query, as searches return them and pages display them."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Match:
    """A gallery image that was retrieved for a query.

    Attributes:
        path: The image's file, or None for an image that was added as an array.
        distance: Its distance to the query, after re-ranking if that was requested. With any method, it is within
            the gallery's threshold exactly if `same_person` is True.
        same_person: Whether the distance before re-ranking is within the gallery's threshold, or None if the gallery
            has none. In an evaluation report, whether the identity labels are equal.
        identity: The person's name in the gallery, or None if the image has none.
        camera: The image's camera, or None if it is unknown.
        changed: Whether the file at `path` differs from the one that was indexed. An absent file is not changed.
        track: The image's track, or None if it is unknown.
    """

    path: Path | None
    distance: float
    same_person: bool | None
    identity: str | None = None
    camera: str | None = None
    changed: bool = False
    track: str | None = None


@dataclass(frozen=True)
class SearchResult:
    """The top-k matches of one query.

    Attributes:
        nearest: The matches in ascending order of distance, regardless of the threshold.
        note: The threshold and its false-match rate, or why there is no match decision and what it needs.
    """

    nearest: list[Match]
    note: str = ""

    @property
    def identity(self) -> str | None:
        """The identity of the nearest match that is the same person and has one, or None."""
        return next((match.identity for match in self.nearest if match.same_person and match.identity), None)

    @property
    def no_match(self) -> bool:
        """Whether the threshold rejects every entry of `nearest`."""
        return all(match.same_person is False for match in self.nearest)

    @property
    def matches(self) -> list[Match]:
        """`nearest`, or an empty list if `no_match` is True."""
        return [] if self.no_match else self.nearest

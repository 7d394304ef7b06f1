"""The SQLite schema of a gallery, and the operations within one transaction.

SQLite can leave copies of a row in a page's free space when it rebalances a B-tree, even with `secure_delete`. So
labels, paths and features are kept in `blobs`, whose rows are only appended or overwritten at the same size, and are
never rebalanced. The other tables contain only settings, row ids and 64-bit hashes.
"""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..ranking.calibration import Calibration
from .records import ImageRecord, decode_path, encode_path

SCHEMA = """
PRAGMA page_size = 32768;
CREATE TABLE settings (name TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE blobs (id INTEGER PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE free_blobs (size INTEGER, id INTEGER, PRIMARY KEY (size, id)) WITHOUT ROWID;
CREATE TABLE images (
    id INTEGER PRIMARY KEY AUTOINCREMENT, record INTEGER, features INTEGER, masked INTEGER, code INTEGER
);
CREATE TABLE lookup (key INTEGER, image INTEGER, PRIMARY KEY (key, image)) WITHOUT ROWID;
INSERT INTO settings VALUES ('state', '{}');
"""
_RECORD_ALIGNMENT = 128  # records are padded with spaces, so that a free blob often has the required size
_BLOCK_ROWS = 8192

type Ids = NDArray[np.int64]
type Features = NDArray[np.float32]
type View = Literal["features", "masked"]
type KeyKind = Literal["identity", "path", "digest"]


@dataclass
class GalleryState:
    """The counts and settings of a gallery. The names of the fields are the stored keys."""

    revision: int = 0  # incremented whenever an image is inserted or deleted
    image_count: int = 0
    identity_count: int = 0
    unlabeled_count: int = 0
    width: int = 0
    has_masks: bool = False
    has_codes: bool = False
    precision: str = "auto"
    origins: list[str] = field(default_factory=list)  # every `ImageRecord.origin`, encoded
    model_calibration: Calibration | None = None
    own_calibration: Calibration | None = None

    @property
    def person_count(self) -> int:
        """An upper bound, in which each image without an identity is another person."""
        return self.identity_count + self.unlabeled_count

    @property
    def views(self) -> list[View]:
        return ["features", "masked"] if self.has_masks else ["features"]


class Transaction:
    """Reads and changes a gallery through a connection on which a transaction has begun. Image ids are never reused."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        stored = json.loads(self.read_setting("state"))
        calibrations = {key: Calibration(**value) for key, value in stored.items() if isinstance(value, dict)}
        self.state = GalleryState(**stored | calibrations)

    def save_state(self) -> None:
        self.write_setting("state", json.dumps(vars(self.state), default=asdict))

    def read_setting(self, name: str) -> Any:
        return self._connection.execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchone()[0]

    def write_setting(self, name: str, value: str | bytes) -> None:
        self._connection.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, value))

    def get_origins(self) -> list[str]:
        return [decode_path(origin) for origin in self.state.origins]

    def get_last_id(self) -> int:
        return self._connection.execute("SELECT coalesce(max(id), 0) FROM images").fetchone()[0]

    def list_ids(self, after: int = 0) -> Ids:
        """Return the ascending ids that are greater than `after`."""
        rows = self._connection.execute("SELECT id FROM images WHERE id > ? ORDER BY id", (after,))
        return np.fromiter((row[0] for row in rows), np.int64)

    def select_existing(self, ids: Ids) -> Ids:
        """Return those `ids` that exist, in the given order."""
        query = "SELECT images.id FROM json_each(?) CROSS JOIN images ON images.id = value"
        return np.fromiter((row[0] for row in self._connection.execute(query, (json.dumps(ids.tolist()),))), np.int64)

    def find_ids(self, kind: KeyKind, value: str, limit: int = -1) -> list[int]:
        """Return the images with an identity or a digest, or those at or under an absolute path."""
        query = "SELECT image FROM lookup WHERE key = ? LIMIT ?"
        return [row[0] for row in self._connection.execute(query, (_hash_key(kind, value), limit))]

    def read_records(self, ids: Iterable[int]) -> dict[int, ImageRecord]:
        """Return the records of those `ids` that exist, in the given order."""
        return {image_id: ImageRecord.deserialize(content) for image_id, content in self._read_blobs("record", ids)}

    def read_features(self, ids: Iterable[int], view: View = "features") -> tuple[Ids, Features]:
        """Return those `ids` that exist, in the given order, and their features (N, D)."""
        existing_ids, content = [], bytearray()
        for image_id, vector in self._read_blobs(view, ids):
            existing_ids.append(image_id)
            content += vector
        features = np.frombuffer(content, "<f4").reshape(len(existing_ids), self.state.width)
        return np.array(existing_ids, np.int64), features

    def iterate_codes(self) -> Iterator[tuple[Ids, NDArray[np.uint8]]]:
        """Yield blocks of ascending ids, with their product-quantized codes."""
        cursor = self._connection.execute(
            "SELECT images.id, content FROM images CROSS JOIN blobs ON blobs.id = code ORDER BY images.id"
        )
        while rows := cursor.fetchmany(_BLOCK_ROWS):
            ids, codes = zip(*rows, strict=True)
            yield np.array(ids), np.frombuffer(b"".join(codes), np.uint8).reshape(len(ids), -1)

    def insert_codes(self, ids: Ids, codes: NDArray[np.uint8]) -> None:
        rows = [
            (self._write_blob(code.tobytes()), image_id) for image_id, code in zip(ids.tolist(), codes, strict=True)
        ]
        self._connection.executemany("UPDATE images SET code = ? WHERE id = ?", rows)

    def insert_image(self, record: ImageRecord, vectors: Sequence[Features]) -> None:
        """Insert an image with one vector (D,) for each of `state.views`."""
        content = record.serialize()
        contents = [content + b" " * (-len(content) % _RECORD_ALIGNMENT)]
        contents += [vector.astype("<f4", copy=False).tobytes() for vector in vectors]
        blob_ids = [*map(self._write_blob, contents), None][:3]
        self._update_counts(record, 1)
        image_id = self._connection.execute("INSERT INTO images VALUES (NULL, ?, ?, ?, NULL)", blob_ids).lastrowid
        self._connection.executemany(
            "INSERT INTO lookup VALUES (?, ?)", [(key, image_id) for key in _list_keys(record)]
        )
        if record.origin and encode_path(record.origin) not in self.state.origins:
            self.state.origins.append(encode_path(record.origin))

    def delete_image(self, image_id: int, record: ImageRecord) -> None:
        """Delete an image, and overwrite its record and features with zeros."""
        execute = self._connection.execute
        blob_ids = execute("SELECT record, features, masked, code FROM images WHERE id = ?", (image_id,)).fetchone()
        execute("UPDATE blobs SET content = zeroblob(length(content)) WHERE id IN (?, ?, ?, ?)", blob_ids)
        execute("INSERT INTO free_blobs SELECT length(content), id FROM blobs WHERE id IN (?, ?, ?, ?)", blob_ids)
        execute("DELETE FROM images WHERE id = ?", (image_id,))
        keys = [(key, image_id) for key in _list_keys(record)]
        self._connection.executemany("DELETE FROM lookup WHERE key = ? AND image = ?", keys)
        self._update_counts(record, -1)

    def _update_counts(self, record: ImageRecord, change: int) -> None:
        """Count an image that is not in `lookup` yet, or no longer."""
        self.state.revision += 1
        self.state.image_count += change
        if not record.identity:
            self.state.unlabeled_count += change
        elif not self.find_ids("identity", record.identity, limit=1):
            self.state.identity_count += change

    def _read_blobs(self, column: str, ids: Iterable[int]) -> Iterable[tuple[int, bytes]]:
        # CROSS JOIN fixes the order of the loops, and so that of the rows.
        query = (
            "SELECT images.id, content FROM json_each(?) CROSS JOIN images ON images.id = value "
            f"CROSS JOIN blobs ON blobs.id = images.{column}"
        )
        return self._connection.execute(query, (json.dumps([*map(int, ids)]),))

    def _write_blob(self, content: bytes) -> int | None:
        execute = self._connection.execute
        free_blob = execute("SELECT id FROM free_blobs WHERE size = ? LIMIT 1", (len(content),)).fetchone()
        if free_blob is None:
            return execute("INSERT INTO blobs (content) VALUES (?)", (content,)).lastrowid
        execute("DELETE FROM free_blobs WHERE size = ? AND id = ?", (len(content), *free_blob))
        execute("UPDATE blobs SET content = ? WHERE id = ?", (content, *free_blob))
        return free_blob[0]


def _list_keys(record: ImageRecord) -> set[int]:
    values: dict[KeyKind, str] = {"identity": record.identity, "digest": record.digest}
    keys = {_hash_key(kind, value) for kind, value in values.items() if value}
    for path in {record.path, record.real_path} - {""}:
        keys.update([_hash_key("path", path), *_hash_directories(os.path.dirname(path))])
    return keys


@lru_cache(1024)
def _hash_directories(directory: str) -> tuple[int, ...]:
    """Return the keys of `directory` and of its ancestors."""
    parent = os.path.dirname(directory)
    return (_hash_key("path", directory), *(_hash_directories(parent) if parent != directory else ()))


def _hash_key(kind: KeyKind, value: str) -> int:
    content = os.fsencode(value) if kind == "path" else value.encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8, person=kind.encode()).digest(), signed=True)

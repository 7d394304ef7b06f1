"""A cache of features, each of which can be decrypted only with the image that it describes.

An entry's key contains a digest of the image's pixels, and is never stored. So once an image is deleted, its features
cannot be recovered from the cache, nor from a backup of it. A key ends in that digest, whose one-way tag lets a gallery
erase an image's entries without the image.
"""

import hashlib
import hmac
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..utils.log import logger

FILE_NAME = "features-2.sqlite"
_PLAINTEXT_FILES = "features-1.sqlite*"  # written up to release 0.2.0
_MAX_BYTES = 4 << 30
_MAX_AGE_SECONDS = 30 * 24 * 3600
_LOCK_TIMEOUT_SECONDS = 60
_TAG_BYTES = 16
_DIGEST_BYTES = 32
_SCHEMA = """
PRAGMA page_size = 32768;
PRAGMA auto_vacuum = FULL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS features (id BLOB UNIQUE, created INTEGER, value BLOB);
CREATE INDEX IF NOT EXISTS features_by_age ON features (created);
CREATE TABLE IF NOT EXISTS images (id BLOB PRIMARY KEY, tag BLOB) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS images_by_tag ON images (tag);
CREATE TRIGGER IF NOT EXISTS delete_image AFTER DELETE ON features BEGIN DELETE FROM images WHERE id = old.id; END;
"""


class FeatureCache:
    """Maps keys to features, and keeps the newest 4 GB for 30 days. Any number of processes may share it.

    No method raises for a storage fault: the first one logs a warning and disables this instance.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        self._connection: sqlite3.Connection | None = None
        with self._disable_on_error():
            self._prepare_directory()
            self._connection = connection = sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_SECONDS)
            connection.executescript(_SCHEMA)
            with connection:
                connection.execute("DELETE FROM features WHERE created < ?", (time.time() - _MAX_AGE_SECONDS,))

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def get(self, key: bytes) -> NDArray[np.float32] | None:
        """Return the features under `key`, or None if they are absent or corrupt."""
        if self._connection:
            with self._disable_on_error():
                query = "SELECT CAST(value AS BLOB) FROM features WHERE id = ?"
                row = self._connection.execute(query, (_derive_row_id(key),)).fetchone()
                if row and (content := _decrypt_value(key, row[0] or b"")):
                    return np.frombuffer(content, np.float32)
        return None

    def put(self, entries: Sequence[tuple[bytes, NDArray[np.float32]]]) -> None:
        if not (entries and self._connection):
            return
        now = int(time.time())
        rows = [(_derive_row_id(key), now, _encrypt_value(key, features.tobytes())) for key, features in entries]
        with self._disable_on_error(), self._connection as connection:
            connection.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", rows)
            tags = [
                (row[0], _derive_image_tag(key[-_DIGEST_BYTES:])) for row, (key, _) in zip(rows, entries, strict=True)
            ]
            connection.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", tags)
            max_rows = _MAX_BYTES // len(rows[0][2])
            connection.execute("DELETE FROM features WHERE rowid <= (SELECT max(rowid) FROM features) - ?", (max_rows,))

    def erase(self, image_tags: Iterable[str] | None) -> None:
        """Delete the entries, of every model, for the results of `compute_image_tag`. None deletes all entries."""
        if not self._connection:
            return
        with self._disable_on_error(), self._connection as connection:
            if image_tags is None:
                connection.execute("DELETE FROM features")
            else:
                statement = "DELETE FROM features WHERE id IN (SELECT id FROM images WHERE tag = ?)"
                connection.executemany(statement, [(bytes.fromhex(tag),) for tag in image_tags])

    def _prepare_directory(self) -> None:
        directory = self._path.parent
        for path in directory.glob(_PLAINTEXT_FILES):
            path.unlink(missing_ok=True)
        if not self._path.exists():  # closing any descriptor of an open database would drop this process's locks
            self._path.touch(0o600)
        with suppress(OSError):  # another user owns it
            self._path.chmod(0o600)
            # $TLREID_CACHE may name a directory that has other uses, whose mode must stay unchanged.
            is_dedicated = all(
                path.name.startswith(("features-", "graphs", "segmenters")) for path in directory.iterdir()
            )
            if is_dedicated and directory.stat().st_mode & 0o077:
                directory.chmod(0o700)

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self.close()
            logger.warning(f"continuing without the feature cache {self._path} ({error}).")
            if type(error) is sqlite3.DatabaseError:  # the file is corrupt, so the next run starts a new one
                with suppress(OSError):
                    self._path.unlink()


def compute_image_tag(pixels: NDArray[np.uint8]) -> str:
    """Return what identifies the entries of an image, given its `pixels` at the model's input size."""
    return _derive_image_tag(hashlib.sha256(pixels.data).digest()).hex()


def _derive_image_tag(pixel_digest: bytes) -> bytes:
    return hmac.digest(pixel_digest, b"image", "sha256")[:_TAG_BYTES]


def _derive_row_id(key: bytes) -> bytes:
    return hmac.digest(key, b"id", "sha256")


def _encrypt_value(key: bytes, plaintext: bytes) -> bytes:
    """Synthetic-IV encryption: the plaintext's HMAC authenticates it, and is the nonce of a SHAKE-256 key stream."""
    tag = _compute_tag(key, plaintext)
    return tag + _apply_key_stream(key, tag, plaintext)


def _decrypt_value(key: bytes, value: bytes) -> bytes | None:
    tag = value[:_TAG_BYTES]
    plaintext = _apply_key_stream(key, tag, value[_TAG_BYTES:])
    return plaintext if tag == _compute_tag(key, plaintext) else None


def _compute_tag(key: bytes, plaintext: bytes) -> bytes:
    return hmac.digest(key, b"tag" + plaintext, "sha256")[:_TAG_BYTES]


def _apply_key_stream(key: bytes, nonce: bytes, content: bytes) -> bytes:
    key_stream = hashlib.shake_256(key + nonce).digest(len(content))
    return (np.frombuffer(content, np.uint8) ^ np.frombuffer(key_stream, np.uint8)).tobytes()

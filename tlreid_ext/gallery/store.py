"""A gallery on disk: `gallery.json`, which names the directory of its model, database and fitted re-rankers.

Each transaction has its own connection, so a store may be shared by threads and inherited by a fork. The database
uses a rollback journal: unlike a write-ahead log, it keeps no old pages after a commit, and allows read-only use.
"""

import os
import re
import secrets
import shutil
import sqlite3
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..embedding.trained_model import TrainedModel
from ..errors import UserError, get_first_line
from ..utils.files import PathLike, atomic_write, check_version, lock_directory, read_json, write_json
from ..utils.log import logger
from ..utils.outputs import GALLERY
from . import format1
from .database import SCHEMA, Transaction

FORMAT_VERSION = 2
MANIFEST = GALLERY.manifest_name
MAX_EXACT_SIZE = 100_000
_MODEL_NAME, _DATABASE_NAME, _FITTED_NAME = "model.pth", "records.sqlite", "fitted"
_GENERATION_PATTERN = re.compile(r"generation-[0-9a-f]{12}")
_LOCK_TIMEOUT_SECONDS = 600
_ENCODING_ROWS = 8192


class GalleryStore:
    """The files of one gallery. One of format 1 is read into memory, and converted on disk by the first write.

    Raises:
        UserError: If `directory` holds no gallery.
    """

    def __init__(self, directory: PathLike) -> None:
        self.directory = Path(os.path.abspath(Path(directory).expanduser()))
        self.manifest = self._read_manifest()
        self._memory_database: sqlite3.Connection | None = None
        self._memory_lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return GalleryStore, (self.directory,)

    def __del__(self) -> None:
        if connection := getattr(self, "_memory_database", None):
            connection.close()

    @property
    def generation(self) -> Path:
        return self.directory / self.manifest["generation"]

    def load_model(self) -> TrainedModel:
        self._refresh_manifest()
        return TrainedModel.load(self.generation / _MODEL_NAME)

    def check_model(self, model: TrainedModel) -> None:
        if model.fingerprint != self.manifest["fingerprint"]:
            raise UserError(
                f"{self.directory} was made with another model or flip setting; use that one, or another directory"
            )

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        """Yield a consistent view. A writer waits for it to end, so it must be short."""
        with self._memory_lock:
            self._refresh_manifest()
            if self.manifest["version"] == 1 and self._memory_database is None:
                self._load_format1()
            if self._memory_database:
                yield Transaction(self._memory_database)
                return
        with self._convert_errors("read"), closing(_connect(self.generation / _DATABASE_NAME)) as connection:
            connection.execute("BEGIN")
            yield Transaction(connection)

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Yield a transaction that is durable when the block ends, or has no effect."""
        self._refresh_manifest()
        if self.manifest["version"] == 1:
            with lock_directory(self.directory):
                self.migrate()
        with self._convert_errors("write"), closing(_connect(self.generation / _DATABASE_NAME)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            transaction = Transaction(connection)
            revision, last_id = transaction.state.revision, transaction.get_last_id()
            yield transaction
            _encode_images(transaction, last_id)
            transaction.save_state()
            if transaction.state.revision != revision:
                # Before the commit, so that a kill cannot leave a deleted image's features in these files.
                _remove_tree(self.generation / _FITTED_NAME)
            if _GENERATION_PATTERN.fullmatch(replaced := self.manifest.get("replaces", "")):
                _remove_tree(self.directory / replaced)
            connection.execute("COMMIT")

    def migrate(self) -> None:
        """Convert a gallery of format 1 on disk. The caller must hold the directory's lock."""
        self._refresh_manifest()
        if self.manifest["version"] > 1:
            return

        def write_contents(generation: Path, transaction: Transaction) -> None:
            with atomic_write(generation / _MODEL_NAME) as file, (self.generation / _MODEL_NAME).open("rb") as source:
                shutil.copyfileobj(source, file)
            self._import_format1(transaction)

        metadata = {key: self.manifest[key] for key in ("model", "fingerprint")}
        _write_generation(self.directory, metadata | {"replaces": self.generation.name}, write_contents)
        self._refresh_manifest()

    def load_fitted(self, method: str, generation: Path, revision: int) -> dict[str, np.ndarray] | None:
        """Return the stored state of a re-ranking method at `revision`, or None if it is absent or damaged."""
        path = self._get_fitted_path(method, generation, revision)
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
            return dict(np.load(file))
        return None

    def save_fitted(self, method: str, generation: Path, revision: int, arrays: Mapping[str, Any]) -> None:
        """Store the state of a re-ranking method, unless the gallery has changed since `revision` or is read-only."""
        # The transaction excludes writers, which would otherwise miss this file when they erase an image.
        with self.read() as transaction, suppress(UserError):
            if (self.generation, transaction.state.revision) == (generation, revision) and self.manifest["version"] > 1:
                with atomic_write(self._get_fitted_path(method, generation, revision), durable=False) as file:
                    np.savez(file, **arrays)

    def _get_fitted_path(self, method: str, generation: Path, revision: int) -> Path:
        name = (
            f"{method}.npz"
            if self.manifest["version"] == 1
            else f"{_FITTED_NAME}/{method}-{__version__}-{revision}.npz"
        )
        return generation / name

    def _read_manifest(self) -> dict[str, Any]:
        path = self.directory / MANIFEST
        if not path.is_file():
            raise UserError(f"no gallery at {self.directory}; make one with `tlreid index`")
        manifest = read_json(path)
        if not isinstance(manifest, dict) or "version" not in manifest:
            raise UserError(f"{path} is damaged or not the manifest of a gallery; check the gallery's directory")
        check_version(self.directory, manifest["version"], FORMAT_VERSION)
        if not (_GENERATION_PATTERN.fullmatch(str(manifest.get("generation"))) and "fingerprint" in manifest):
            raise self._make_damage_error(f"{MANIFEST} is incomplete")
        return manifest

    def _refresh_manifest(self) -> None:
        with self._memory_lock:
            manifest = self._read_manifest()
            if manifest["fingerprint"] != self.manifest["fingerprint"]:
                raise UserError(f"{self.directory} was replaced by a gallery of another model; open it again")
            if manifest != self.manifest and self._memory_database:
                self._memory_database.close()
                self._memory_database = None
            self.manifest = manifest

    def _load_format1(self) -> None:
        if self.manifest.get("pictures", 0) > MAX_EXACT_SIZE:
            logger.info(f"{self.directory} has format 1, which is slow to open. Any `tlreid index` converts it.")
        connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        try:
            _initialize_database(connection, self._import_format1)
        except UserError:
            connection.close()
            manifest = self.manifest
            self._refresh_manifest()
            if self.manifest == manifest:  # otherwise a writer has just converted the gallery
                raise
        else:
            self._memory_database = connection

    def _import_format1(self, transaction: Transaction) -> None:
        try:
            format1.import_gallery(self.directory, self.manifest, transaction)
        except (OSError, ValueError, LookupError, EOFError) as error:
            raise self._make_damage_error(get_first_line(error)) from error

    @contextmanager
    def _convert_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            is_damaged = type(error) is sqlite3.DatabaseError or error.sqlite_errorcode == sqlite3.SQLITE_ERROR
            if is_damaged or not (self.generation / _DATABASE_NAME).exists():
                raise self._make_damage_error(get_first_line(error)) from error
            raise UserError(f"cannot {action} {self.directory}: {error}") from error

    def _make_damage_error(self, cause: str) -> UserError:
        return UserError(f"the gallery {self.directory} is damaged ({cause}); restore it, or remove it and index again")


def create_gallery(directory: Path, model: TrainedModel, fill: Callable[[Transaction], None]) -> None:
    """Create a gallery with the contents that `fill` inserts. The caller must hold the directory's lock."""

    def write_contents(generation: Path, transaction: Transaction) -> None:
        model.save(generation / _MODEL_NAME)
        fill(transaction)

    _write_generation(directory, {"model": model.name, "fingerprint": model.fingerprint}, write_contents)


def _write_generation(
    directory: Path, metadata: dict[str, Any], write_contents: Callable[[Path, Transaction], None]
) -> None:
    """Write a new generation directory, switch the manifest to it atomically, and remove all others."""
    generation = directory / f"generation-{secrets.token_hex(6)}"
    try:
        generation.mkdir()
        with closing(_connect(generation / _DATABASE_NAME, "rwc")) as connection:
            _initialize_database(connection, lambda transaction: write_contents(generation, transaction))
        write_json(directory / MANIFEST, {"version": FORMAT_VERSION, "generation": generation.name, **metadata})
    except sqlite3.OperationalError as error:
        raise UserError(f"cannot write {directory}: {error}") from error
    finally:
        keep = read_json(directory / MANIFEST)["generation"] if (directory / MANIFEST).exists() else None
        for child in directory.iterdir():
            if _GENERATION_PATTERN.fullmatch(child.name) and child.name != keep:
                shutil.rmtree(child, ignore_errors=True)


def _connect(path: Path, mode: str = "rw") -> sqlite3.Connection:
    """Open a database. SQLite opens a write-protected file for reading only."""
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    connection = sqlite3.connect(uri, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None, uri=True)
    try:
        connection.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA; PRAGMA cache_size = -65536")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _initialize_database(connection: sqlite3.Connection, fill: Callable[[Transaction], None]) -> None:
    connection.executescript(SCHEMA)
    connection.execute("BEGIN")
    transaction = Transaction(connection)
    fill(transaction)
    _encode_images(transaction, 0)
    transaction.save_state()
    connection.execute("COMMIT")


def _encode_images(transaction: Transaction, last_id: int) -> None:
    """Give the images after `last_id` their FAISS codes, or all images once there are over `MAX_EXACT_SIZE`."""
    state = transaction.state
    if not state.has_codes and state.image_count <= MAX_EXACT_SIZE:
        return
    ids = transaction.list_ids(last_id if state.has_codes else 0)
    if len(ids) == 0:
        return
    from .faiss_index import TRAINING_SIZE, compute_codes, train_codebook

    if not state.has_codes:
        sample = transaction.read_features(ids[:: max(1, len(ids) // TRAINING_SIZE)])[1]
        transaction.write_setting("codebook", train_codebook(sample))
        state.has_codes = True
    codebook = transaction.read_setting("codebook")
    for start in range(0, len(ids), _ENCODING_ROWS):
        block_ids, features = transaction.read_features(ids[start : start + _ENCODING_ROWS])
        transaction.insert_codes(block_ids, compute_codes(codebook, features))


def _remove_tree(directory: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(directory)

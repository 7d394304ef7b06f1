"""Numbered frames, streamed from a video file or from a directory of images."""

import hashlib
import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from ..errors import UserError
from ..utils.files import compute_sha256
from ..utils.log import logger
from ..utils.progress import prefetch_map
from .images import SUFFIXES, Pixels, UnreadableImageError, is_ignored_file, read_bytes, read_image, read_image_size


class VideoFile:
    """Frames are counted in the order of display and never by time, so a variable frame rate changes nothing."""

    def __init__(self, path: Path, *, rotate: bool = True) -> None:
        self.path, self._rotate = path, rotate
        with self._open_container() as container:
            packets = container.demux(container.streams.video[0])
            self.frame_count = sum(packet.size > 0 and not packet.is_discard for packet in packets)
        with closing(self.read_frames([0])) as frames:
            self.frame_size = next(frames).shape[1::-1]

    def compute_fingerprint(self) -> str:
        return compute_sha256(self.path)

    def get_frame_name(self, index: int) -> str:
        return f"frame {index + 1:,} of {self.frame_count:,}"

    def find_indices(self, numbers: NDArray[np.int64], first_number: int, _numbering: str | None) -> NDArray[np.int64]:
        """Return the index of the frame with each of `numbers`, where `first_number` is that of index 0."""
        return numbers - first_number

    def read_frames(self, indices: Sequence[int]) -> Generator[Pixels]:
        """Yield the RGB pixels (height, width, 3) of the frames at the ascending `indices`."""
        reformatter, decoded_count = VideoReformatter(), 0
        with self._open_container() as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            frames = container.decode(stream)
            for index in indices:
                while decoded_count <= index:
                    if (frame := next(frames, None)) is None:
                        raise UserError(
                            f"only {decoded_count:,} frames of {self.path} can be decoded, and frame {index + 1:,} is "
                            "needed; check that the file is complete"
                        )
                    decoded_count += 1
                assert frame is not None
                pixels = reformatter.reformat(frame, format="rgb24").to_ndarray().view(np.uint8)
                yield np.rot90(pixels, round(frame.rotation / 90) if self._rotate else 0)

    @contextmanager
    def _open_container(self) -> Iterator[InputContainer]:
        try:
            # The protocol keeps FFmpeg from reading the name as a URL, and a playlist from opening one.
            with av.open(f"file:{self.path}", "r", options={"protocol_whitelist": "file"}) as container:
                if not container.streams.video or container.format.name == "tty":  # FFmpeg renders text files
                    raise UserError(f"{self.path} has no video stream; give a video or a directory of frames")
                yield container
        except av.FFmpegError as error:
            raise UserError(f"cannot decode {self.path}: {error.strerror}; give a complete video file") from error


class FrameDirectory:
    """Image files in the numeric order of their names, directly in `path` or in the `img1` of a MOT sequence."""

    def __init__(self, path: Path) -> None:
        self.path = path
        directory = path / "img1" if (path / "img1").is_dir() else path
        names = [name for name in os.listdir(directory) if os.path.splitext(name)[1].lower() in SUFFIXES]
        names = sorted((name for name in names if not is_ignored_file(name)), key=_split_numbers)
        if not names:
            raise UserError(f"no frames directly in {directory}; give one video, or the directory of its frames")
        self._paths = [directory / name for name in names]
        self._name_numbers = _parse_frame_numbers(self._paths)
        self.frame_count = len(names)
        self.frame_size = read_image_size(self._paths[0])[::-1]

    def compute_fingerprint(self) -> str:
        """Hash the name and size of every file, and the content of about 16."""
        digest = hashlib.sha256()
        for path in self._paths:
            digest.update(b"%s %d " % (os.fsencode(path.name), path.stat().st_size))
        for path in self._paths[:: max(1, self.frame_count // 16)]:
            digest.update(read_bytes(path))
        return digest.hexdigest()

    def get_frame_name(self, index: int) -> str:
        return self._paths[index].name

    def find_indices(self, numbers: NDArray[np.int64], first_number: int, numbering: str | None) -> NDArray[np.int64]:
        """Return the index of the frame with each of `numbers`: -1 in a gap, and `frame_count` or more past the end.

        `numbering` is "names" if `numbers` are those in the file names, "order" if they count the files from
        `first_number`, or None to infer which.
        """
        by_order, name_numbers = numbers - first_number, self._name_numbers
        if name_numbers is None and numbering == "names":
            raise UserError(f"the file names in {self.path} have no frame numbers; give --frame-numbers order")
        if name_numbers is None or numbering == "order":
            return by_order

        def match_names(shift: int) -> NDArray[np.int64]:
            indices = np.searchsorted(name_numbers, numbers + shift)
            return np.where(np.isin(numbers + shift, name_numbers) | (indices == self.frame_count), indices, -1)

        def is_found(indices: NDArray[np.int64]) -> NDArray[np.bool_]:
            return (indices >= 0) & (indices < self.frame_count)

        if numbering == "names":
            return match_names(0)
        # The names may count from 0 where the boxes count from 1, or the reverse.
        by_name = match_names(int(name_numbers[0]) - first_number if name_numbers[0] <= 1 else 0)
        for indices in (by_name, match_names(0)):
            if is_found(indices).all():
                return indices
        if not is_found(by_order).all():
            return by_name
        if is_found(by_name).mean() <= 0.5:  # timestamps, an excerpt, or every n-th frame
            return by_order
        raise UserError(
            f"{self.path} has no file for frame {numbers[~is_found(by_name)].min()}; give --frame-numbers names if the "
            "boxes use the numbers in the file names, or --frame-numbers order if they count the files"
        )

    def read_frames(self, indices: Sequence[int]) -> Generator[Pixels | None]:
        """Yield the RGB pixels (height, width, 3) of the frames at `indices`, or None for an unreadable one."""

        def read_frame(index: int) -> Pixels | None:
            try:
                return np.asarray(read_image(self._paths[index]))
            except UnreadableImageError as error:
                logger.info(f"Skipped: {error}")
                return None

        yield from prefetch_map(read_frame, indices)


def open_frames(path: Path, *, rotate: bool = True) -> VideoFile | FrameDirectory:
    """Open a video or a directory of frames. `rotate` applies a video's display rotation, as players do."""
    if path.is_dir():
        return FrameDirectory(path)
    if not path.is_file():
        raise UserError(f"no video file or directory of frames at {path}")
    return VideoFile(path, rotate=rotate)


def _split_numbers(name: str) -> tuple[list[str | int], str]:
    """Return a sort key under which `2.jpg` precedes `10.jpg`."""
    parts = re.split(r"(\d+)", os.path.splitext(name)[0])
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _parse_frame_numbers(paths: list[Path]) -> NDArray[np.int64] | None:
    """Return the ascending numbers in the names, or None unless the names differ in exactly one number."""
    keys = [_split_numbers(path.name)[0] for path in paths]
    for index in range(1, len(keys)):
        if keys[index] == keys[index - 1]:
            raise UserError(f"{paths[index - 1]} and {paths[index].name} are the same frame; keep only one")
    if len(keys) > 1 and len({tuple(key[::2]) for key in keys}) > 1 and len(keys[0]) + len(keys[-1]) > 2:
        other = next(path for path, key in zip(paths, keys, strict=True) if key[::2] != keys[0][::2])
        raise UserError(
            f"{paths[0]} and {other.name} are not named as frames of one video; give each video its own directory, "
            "with no other images"
        )
    columns = [column for column in list(zip(*keys, strict=False))[1::2] if len(set(column)) == len(keys)]
    if len(columns) != 1 or list(columns[0]) != sorted(columns[0]) or columns[0][-1] >= 2**62:
        return None
    return np.array(columns[0], np.int64)

"""Synthetic videos of pedestrians who walk past several cameras, with a perfect tracker's boxes in MOT format."""

import random
from dataclasses import dataclass
from pathlib import Path

import av
from PIL import Image, ImageEnhance

from ..utils.files import PathLike, atomic_write, write_text
from .synthetic_dataset import _Person, _render_background

_FRAME_WIDTH, _FRAME_HEIGHT = 384, 160
_BOX_WIDTH, _BOX_HEIGHT = 64, 128
_TRACK_LENGTH = 12  # frames
_ENTRY_INTERVAL = 3  # frames between two people, who are then 87 pixels apart and do not occlude each other


@dataclass(frozen=True)
class SyntheticVideo:
    """The files of one camera, and the ground truth that they do not contain."""

    camera: str
    video_path: Path
    boxes_path: Path
    identities: dict[int, int]  # by track number; an identity is from 1 to `person_count` in every camera


def write_synthetic_videos(
    directory: PathLike, person_count: int = 12, camera_count: int = 2, seed: int = 0
) -> list[SyntheticVideo]:
    """Write `camN.mp4` and `camN.txt` for N from 1 to `camera_count`, and return a record for each camera.

    Every person crosses every camera once, in 12 frames and in another order, with up to four people in a frame.
    """
    rng = random.Random(seed)
    people = {identity: _Person.sample_appearance(rng) for identity in range(1, person_count + 1)}
    videos = []
    for camera_number in range(1, camera_count + 1):
        identities = dict(enumerate(rng.sample(list(people), person_count), 1))
        stem = Path(directory, f"cam{camera_number}")
        video = SyntheticVideo(stem.name, stem.with_suffix(".mp4"), stem.with_suffix(".txt"), identities)
        _write_video(video, [people[identity] for identity in identities.values()], camera_number, rng)
        videos.append(video)
    return videos


def _write_video(video: SyntheticVideo, people: list[_Person], camera_number: int, rng: random.Random) -> None:
    background = Image.new("RGB", (_FRAME_WIDTH, _FRAME_HEIGHT))
    for left in range(0, _FRAME_WIDTH, 64):
        background.paste(_render_background(rng, camera_number).resize((64, _FRAME_HEIGHT)), (left, 0))
    tops, lines = [rng.randint(0, _FRAME_HEIGHT - _BOX_HEIGHT) for _ in people], []
    with atomic_write(video.video_path, durable=False) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=5, width=_FRAME_WIDTH, height=_FRAME_HEIGHT, options={"qmax": "3"})
        for frame_index in range((len(people) - 1) * _ENTRY_INTERVAL + _TRACK_LENGTH):
            image = background.copy()
            for track_index, (person, top) in enumerate(zip(people, tops, strict=True)):
                if 0 <= (step := frame_index - track_index * _ENTRY_INTERVAL) < _TRACK_LENGTH:
                    left = step * (_FRAME_WIDTH - _BOX_WIDTH) // (_TRACK_LENGTH - 1)
                    figure = person.render_figure(rng).reduce(2)
                    image.paste(figure, (left, top), figure)
                    box = f"{left},{top},{_BOX_WIDTH},{_BOX_HEIGHT}"
                    lines.append(f"{frame_index + 1},{track_index + 1},{box},1,-1,-1,-1\n")
            image = ImageEnhance.Brightness(image).enhance(0.8 + 0.08 * (camera_number % 4))
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    write_text(video.boxes_path, "".join(lines))

"""`tlreid crop`, on frames whose pixels encode their own index and position."""

import csv
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from support import read_directory_contents, run_cli, run_failing_cli

from tlreid_ext.data import cropping
from tlreid_ext.data.cropping import crop_video
from tlreid_ext.data.reader import read_dataset, read_images
from tlreid_ext.demo.synthetic_video import write_synthetic_videos
from tlreid_ext.utils.files import lock_directory

WIDTH, HEIGHT, FRAME_COUNT = 160, 96, 6
BOXES = [(frame, track, 60 * track - 50 + 5 * frame, 20 * track, 20, 40) for frame in range(1, 7) for track in (1, 2)]


def render_frame(index):
    """Red is 30 times `index`, green is x and blue is y."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    return np.dstack([np.full_like(x, 30 * index), x, y]).astype(np.uint8)


def write_video(path, frames=None, rotation=0, timestamps=None):
    frames = [render_frame(index) for index in range(FRAME_COUNT)] if frames is None else frames
    frames = [np.ascontiguousarray(np.rot90(pixels, -rotation // 90)) for pixels in frames]
    with av.open(str(path), "w") as container:
        height, width = frames[0].shape[:2]
        stream = container.add_stream("libx264", 25, {"crf": "4", "bf": "2"}, width=width, height=height)
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels, timestamp in zip(frames, timestamps or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = timestamp, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_frames(directory, names):
    directory.mkdir(parents=True)
    for index, name in enumerate(names):
        Image.fromarray(render_frame(index)).save(directory / f"{name}.png")
    return directory


def format_rows(rows, suffix="", delimiter=","):
    return "".join(delimiter.join(map(str, row)) + suffix + "\n" for row in rows)


def decode_crops(directory):
    """Return (frame, track, left, top, width, height) of each crop, with the frame and the box read from its pixels."""
    rows = []
    for record in read_images(directory / "crops.csv").records:
        pixels = np.asarray(Image.open(record.path), float)
        (red, x, y), (height, width) = pixels.mean((0, 1)), pixels.shape[:2]
        left, top = x - (width - 1) / 2, y - (height - 1) / 2
        rows.append((round(red / 30) + 1, int(record.track or -1), left, top, width, height))
    return rows


def assert_crops_match(directory, expected):
    actual = np.array(decode_crops(directory))
    np.testing.assert_array_equal(actual[:, [0, 1, 4, 5]], np.array(expected)[:, [0, 1, 4, 5]])
    np.testing.assert_allclose(actual, expected, atol=2.5)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "clip.mp4")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "crops"


@pytest.fixture
def make_command(video, output, tmp_path):
    def build_arguments(boxes=BOXES, *options, frames=video, camera="door"):
        (path := tmp_path / "boxes.txt").write_text(boxes if isinstance(boxes, str) else format_rows(boxes), "utf-8")
        return "crop", frames, "--boxes", path, "--camera", camera, "--out", output, *options

    return build_arguments


def test_directory_and_list_give_camera_track_and_frame(make_command, output):
    assert "12 crops of camera door" in run_cli(*make_command())
    assert (output / "crops.csv").read_text().startswith("path,camera,track,frame\n")
    assert_crops_match(output, BOXES)
    records = read_images(output).records
    assert records == read_images(output / "crops.csv").records
    assert [record[1:5] for record in records] == [("", "door", str(track), frame) for frame, track, *_ in BOXES]
    records[0].path.unlink()
    assert read_images(output).records == records[1:]


@pytest.mark.parametrize(
    "options", [{"rotation": 90}, {"rotation": -90}, {"rotation": 180}, {"timestamps": [3, 4, 9, 10, 40, 41]}], ids=str
)
def test_rotation_and_variable_frame_rate(options, make_command, output, tmp_path):
    run_cli(*make_command(frames=write_video(tmp_path / "phone: 1.mov", **options)))
    assert_crops_match(output, BOXES)


def test_boxes_of_the_unrotated_video_need_no_rotate(make_command, output, tmp_path):
    portrait_frames = [np.rot90(render_frame(index)) for index in range(FRAME_COUNT)]
    video, boxes = write_video(tmp_path / "phone.mp4", portrait_frames, 90), [(f, 1, 120, 50, 20, 40) for f in (1, 2)]
    assert "--no-rotate" in run_failing_cli(*make_command(boxes, frames=video))
    run_cli(*make_command(boxes, "--no-rotate", frames=video))
    assert_crops_match(output, boxes)


@pytest.mark.parametrize(
    "text",
    [
        format_rows(BOXES[::-1], ",0.9,-1,-1,-1\r"),
        format_rows(BOXES + BOXES),
        format_rows([(frame - 1, *rest) for frame, *rest in BOXES]),
        format_rows(BOXES, "  1  -1", "  "),
        format_rows(np.array(BOXES, float), ";0.9;;", ";").replace(".", ","),
        format_rows([[f"{value:.18e}" for value in row] for row in BOXES], delimiter="\t"),
        format_rows(BOXES, ",1,-4.13,7.5,0"),
        format_rows(BOXES, ",0,0,0,0"),
        "\ufeffRun of 2 May\n\n# frame, id, bb_left, bb_top, bb_width, bb_height, conf, x, y, z\n" + format_rows(BOXES),
        ",Track ID,Frame,x1,y1,x2,y2\n" + format_rows((0, t, f, x, y, x + w, y + h) for f, t, x, y, w, h in BOXES),
        "frame,id,x1,y1,w,h,conf,x,y,z\n" + format_rows(BOXES, ",1,-1,-1,-1"),
        "frame,id,cx,cy,w,h\n" + format_rows((f, t, x + w / 2, y + h / 2, w, h) for f, t, x, y, w, h in BOXES),
        "Bild,Spur,Links,Oben,Breite,Höhe\n" + format_rows(BOXES),
        format_rows(BOXES, ",1,1,0.8") + "1,3,9,9,20,40,0,1,1\n1,4,9,9,20,40,1,7,1\n1,5,9,9,20,40,1,1,0.1\n",
        format_rows(BOXES, ",0.7,0,-1") + "1,1,9,9,20,40,0.9,1,-1\n",
        format_rows(BOXES, ",0.7,person") + "1,3,9,9,20,40,0.9,traffic light\n",
    ],
    ids=lambda text: re.sub(r"\W+", "-", text[:24] + text[-12:]),
)
def test_box_file_variants_give_the_same_crops(text, make_command, output):
    run_cli(*make_command(text))
    assert_crops_match(output, BOXES)


@pytest.mark.parametrize(
    ("boxes", "options"),
    [
        ([(f, t, x, y, x + w, y + h) for f, t, x, y, w, h in BOXES], ["--box-format", "xyxy"]),
        ([(f, t, *np.multiply(box, 3)) for f, t, *box in BOXES], ["--box-resolution", "480x288"]),
        ([(f, t, *np.divide(box, [WIDTH, HEIGHT] * 2)) for f, t, *box in BOXES], ["--box-resolution", "1x1"]),
    ],
)
def test_other_coordinates_are_an_error_that_names_the_option(boxes, options, make_command, output):
    assert options[0] in run_failing_cli(*make_command(boxes))
    assert not output.exists()
    run_cli(*make_command(boxes, *options))
    assert_crops_match(output, BOXES)


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ("", "has no boxes"),
        ("1,1,5,5,20,40\n2,1,5,5\n", "line 2: it has 4 values"),
        ("1,1,5,5,20,40\n2,1,5,five,20,40\n", "line 2: the y must be a plain number"),
        ("1,1,5,5,20,40\n\n2.5,1,5,5,20,40\n", "line 3: the frame must be"),
        ("1,1,5,5,nan,40\n", "line 1: the box must be"),
        ([*BOXES, (7, 1, 5, 5, 20, 40)], "it has 6 frames"),
        ([(frame, 0, *box) for frame, _, *box in BOXES], "track 0 has several boxes in frame 1"),
        ([(1, track, 5 * track, 4, 10, 30) for track in range(10)], "smaller video"),
        (format_rows(BOXES, ",0.9,2,-1"), "--person-class"),
        ([(1, 1, 100, 70, 4, 9)], "1 smaller than --min-size"),
    ],
)
def test_invalid_boxes_write_nothing(boxes, message, make_command, output):
    assert message in run_failing_cli(*make_command(boxes))
    assert not output.exists()


def test_invalid_frames_write_nothing(make_command, video, output, tmp_path):
    (tmp_path / "truncated.mp4").write_bytes(video.read_bytes()[:900])
    write_frames(tmp_path / "mixed", ["a1", "a2", "b1"])
    write_frames(tmp_path / "twice", ["1", "01"])
    messages = {"truncated.mp4": "cannot decode", "absent.mp4": "no video", "": "no frames", "mixed": "one video"}
    (tmp_path / "notes.txt").write_text(format_rows(BOXES) * 20)
    for name, message in (messages | {"twice": "the same frame", "notes.txt": "no video stream"}).items():
        assert message in run_failing_cli(*make_command(frames=tmp_path / name))
    assert not output.exists()


def test_boxes_are_clipped_and_every_omission_is_counted(make_command, output):
    others = [(6, 3, -10, 66, 30, 60), (6, 4, 5, 5, 3, 9), (6, 5, -50, 5, 20, 40), (6, 6, 155, 5, 20, 40)]
    log = run_cli(*make_command(BOXES + others))
    assert "Left out 3 boxes: 1 outside the frame, 2 smaller" in log
    assert_crops_match(output, [*BOXES, (6, 3, 0, 66, 20, 30)])


def test_detections_have_no_track(make_command, output):
    detections = [(frame, -1, *box) for frame, _, *box in BOXES]
    run_cli(*make_command(format_rows(detections, ",0.9") + "1,-1,9,9,20,40,0.2\n", "--min-confidence", 0.5))
    assert_crops_match(output, detections)


@pytest.mark.parametrize(
    ("names", "numbers"),
    [
        ([f"img1/{number:06}" for number in range(1, 7)], range(1, 7)),
        ([f"cam2_{number}" for number in range(6)], range(1, 7)),
        (range(1, 7), range(6)),
        (range(7, 13), range(7, 13)),
        (range(7, 13), [1, 2, 3, 4, 5, 6]),
        ([1, 2, 9, 10, 11, 100], [1, 2, 9, 10, 11, 100]),
        (range(0, 30, 5), range(1, 7)),
        (["9-58", "9-59", "10-0", "10-1", "10-58", "11-0"], range(1, 7)),
    ],
)
def test_frame_numbers_find_their_files(names, numbers, make_command, output, tmp_path):
    is_sequence = "img1" in str(names[0])
    write_frames(tmp_path / "frames" / ("img1" * is_sequence), [str(name).removeprefix("img1/") for name in names])
    run_cli(*make_command([(numbers[frame - 1], *rest) for frame, *rest in BOXES], frames=tmp_path / "frames"))
    assert_crops_match(output, BOXES)
    assert sorted({record.frame for record in read_images(output).records}) == list(numbers)


def test_missing_and_unreadable_frames_are_counted(make_command, output, tmp_path):
    frames = write_frames(tmp_path / "frames", range(1, 7))
    (frames / "3.png").unlink()
    (frames / "4.png").write_text("truncated")
    assert "--frame-numbers" in run_failing_cli(*make_command(BOXES[:10], frames=frames))
    assert "2 in frames that have no file, 2 in unreadable frames" in run_cli(*make_command(frames=frames))
    assert_crops_match(output, BOXES[:4] + BOXES[8:])


@pytest.fixture
def slow_video(tmp_path):
    """Twelve noisy frames, whose content changes at frames 5 and 9, and two tracks that do not move."""
    noise = np.random.default_rng(0).integers(4, size=(12, HEIGHT, WIDTH, 3), dtype=np.uint8)
    frames = [render_frame(index // 4) + noise[index] for index in range(12)]
    boxes = [(frame, track, 60 * track, 40, 20, 40) for frame in range(1, 13) for track in (1, 2) if frame >= track]
    return write_video(tmp_path / "slow.mkv", frames), boxes


def test_thinning_keeps_each_change_and_a_common_frame_of_overlapping_tracks(slow_video, make_command, output):
    video, boxes = slow_video
    assert "16 near-identical" in run_cli(*make_command(boxes, frames=video))
    records = read_images(output).records
    assert [[r.frame for r in records if r.track == track] for track in "12"] == [[1, 2, 5, 9], [2, 5, 9]]
    assert "23 crops" in run_cli(*make_command(boxes, "--keep-all", "--overwrite", frames=video))


@pytest.mark.parametrize("written_count", [0, 1, 2, 4, 6])
def test_resumed_run_equals_an_uninterrupted_one(written_count, slow_video, make_command, output, monkeypatch):
    video, boxes = slow_video
    command = make_command(boxes, frames=video)
    run_cli(*command)
    expected = read_directory_contents(output)
    shutil.rmtree(output)
    atomic_write, calls = cropping.atomic_write, iter(range(written_count))

    def write_until_interrupted(path, **options):
        if next(calls, None) is None:
            raise OSError("interrupted")
        return atomic_write(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(cropping, "atomic_write", write_until_interrupted)
        run_failing_cli(*command)
    assert f"{7 - written_count} made now" in run_cli(*command)
    assert read_directory_contents(output) == expected


def test_rerun_restores_only_what_is_missing(make_command, video, output, tmp_path):
    run_cli(*make_command())
    expected = read_directory_contents(output)
    assert " 0 made now" in run_cli(*make_command(frames=shutil.copy(video, tmp_path / "moved.mp4")))
    read_images(output).paths[3].unlink()
    assert " 1 made now" in run_cli(*make_command())
    (output / "crops.csv").unlink()
    run_cli(*make_command())
    assert read_directory_contents(output) == expected


def test_second_video_of_a_camera_gets_other_numbers(make_command, output, tmp_path):
    run_cli(*make_command())
    run_cli(*make_command(frames=write_video(tmp_path / "clip.mp4", timestamps=range(0, 12, 2))))
    run_cli(*make_command(camera="hall"))
    expected = [
        (camera, str(track + offset), frame + offset)
        for camera, offset in (("door", 0), ("door", 1_000_000), ("hall", 0))
        for frame, track, *_ in BOXES
    ]
    assert [record[2:5] for record in read_images(output).records] == expected


def test_other_boxes_replace_crops_only_with_overwrite(make_command, output):
    run_cli(*make_command())
    run_cli(*make_command(camera="hall"))
    before = read_directory_contents(output)
    assert "--overwrite" in run_failing_cli(*make_command(BOXES[-2:]))
    assert read_directory_contents(output) == before
    run_cli(*make_command(BOXES[-2:], "--overwrite"))
    assert_crops_match(output, BOXES + BOXES[-2:])
    assert len(list(output.rglob("*.jpg"))) == 14


def test_camera_names_stay_text(make_command, output):
    cameras = ["../up", "Tür 2, Süd", "门", "=1+1", "'=1+1", 'a"b', "Door", "door", "007", "x" * 300]
    for camera in cameras:
        run_cli(*make_command(BOXES[-1:], camera=camera))
    records = read_images(output).records
    assert [(record.camera, record.track) for record in records] == [(camera, "2") for camera in cameras]
    assert {record.path.parents[1] for record in records} == {output}
    assert ",=" not in (output / "crops.csv").read_text("utf-8")
    assert "missing value" in run_failing_cli(*make_command(camera="NA"))


def test_edits_to_the_list_survive_another_camera(make_command, output):
    run_cli(*make_command())
    rows = list(csv.reader((output / "crops.csv").read_text().splitlines()))
    edited_rows = [["Identity", *rows[0]], *(["Ana", *row] for row in rows[2:])]
    (output / "crops.csv").write_text(format_rows(edited_rows, "", ";"))
    run_cli(*make_command(camera="hall"))
    assert [record[1:3] for record in read_images(output).records] == [("Ana", "door")] * 11 + [("", "hall")] * 12


def test_foreign_list_and_input_directory_are_refused(make_command, output):
    write_frames(output, range(1, 7))
    assert "an input" in run_failing_cli(*make_command(frames=output))
    (output / "crops.csv").write_text("path\nmine.jpg\n")
    assert "was not written by" in run_failing_cli(*make_command())


def test_cameras_are_cropped_concurrently_but_one_recording_is_not(make_command, video, output):
    boxes_path = make_command()[3]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda camera: crop_video(video, boxes_path, camera, output), "abcd"))
    assert sorted(record.camera for record in read_images(output).records) == sorted("abcd" * 12)
    with lock_directory(next(output.glob("a-*"))):
        assert "another process" in run_failing_cli(*make_command(camera="a"))


def test_synthetic_videos_give_a_labeled_data_set(output, tmp_path):
    videos = {video.camera: video for video in write_synthetic_videos(tmp_path, 10, 2, seed=1)}
    for video in videos.values():
        assert crop_video(video.video_path, video.boxes_path, video.camera, output).crop_count > 100
    assert videos["cam1"].identities != videos["cam2"].identities
    rows = [(r.path, videos[r.camera].identities[int(r.track)], r.camera) for r in read_images(output).records]
    (tmp_path / "labels.csv").write_text("path,identity,camera\n" + format_rows(rows))
    splits = read_dataset(tmp_path / "labels.csv")
    assert len({(record.identity, record.camera) for record in splits.train + splits.test}) == 20

"""The demo's second half: from the videos of new cameras to a search, without labels."""

from pathlib import Path

from ..data.cropping import crop_video
from ..data.reader import read_images
from ..embedding.embedder import Embedder
from ..embedding.trained_model import TrainedModel
from ..gallery.indexing import index_images
from ..gallery.search import Gallery
from ..report.search import write_search_page
from ..training.adaptation.run import AdaptationOptions, adapt_model
from ..utils.device import Device
from .synthetic_video import write_synthetic_videos

_QUERY_COUNT = 4


def search_new_cameras(weights: Path, directory: Path, device: Device, *, quick: bool) -> Path:
    """Crop two synthetic videos, adapt `weights` to them, and search one camera for people of the other.

    Returns:
        The path of the search page.
    """
    for video in write_synthetic_videos(directory / "videos", person_count=12 if quick else 20, seed=1):
        crop_video(video.video_path, video.boxes_path, video.camera, crop_directory := directory / "crops")
    records = read_images(crop_directory).records[:: 3 if quick else 1]
    options = AdaptationOptions(step_count=1 if quick else 15, device=device)
    adapt_model(TrainedModel.load(weights, flip=False), records, directory / "adapted", options)

    embedder = Embedder.load(directory / "adapted" / "model.pth", device=device)
    gallery_records = [record for record in records if record.camera != records[0].camera]
    index_images(crop_directory, gallery_records, directory / "gallery", embedder, None, "fp32")
    gallery = Gallery(directory / "gallery", device=device)
    queries = list({r.track: r.path for r in records if r.camera == records[0].camera}.values())[:_QUERY_COUNT]
    write_search_page(page_path := directory / "matches.html", queries, {"none": gallery.search(queries)})
    return page_path

"""The options of the commands that embed, index, search and remove."""

from typing import Any

from .common import (
    add_command,
    add_embedding_options,
    add_hardware_options,
    add_images_argument,
    add_path_pattern_option,
    parse_count,
    parse_path,
)


def add_commands(commands: Any) -> None:
    add = add_command(commands, "embed", "retrieval:embed_images", "write the features of images")
    add_images_argument(add)
    add_embedding_options(add)
    add("--out", type=parse_path, required=True, metavar="FILE.npz", help="the feature file to write")
    add("--masks", type=parse_path, metavar="MASKS", help="person masks; also writes the features without background")

    add = add_command(commands, "index", "retrieval:index_gallery", "create or update a searchable gallery")
    add_images_argument(add)
    add_embedding_options(add)
    add("--out", type=parse_path, required=True, metavar="GALLERY", help="the gallery directory to create or update")
    add("--masks", type=parse_path, metavar="MASKS", help="person masks, for searching with --rerank bar")

    add = add_command(commands, "search", "retrieval:search_gallery", "find each query's nearest gallery images")
    add("queries", type=parse_path, nargs="+", metavar="QUERY", help="images, directories or CSV lists")
    add_path_pattern_option(add)
    gallery_help = "a directory that `tlreid index` wrote"
    add("--gallery", type=parse_path, required=True, metavar="GALLERY", help=gallery_help)
    add("--top-k", type=parse_count, default=10, metavar="N", help="the matches per query (default: %(default)s)")
    methods = ["none", "k-reciprocal", "bar", "bar-plus"]
    rerank_help = "the re-ranking method (default: none; k-reciprocal if the option has no value)"
    add("--rerank", nargs="?", const="k-reciprocal", default="none", choices=methods, help=rerank_help)
    add("--masks", type=parse_path, metavar="MASKS", help="the queries' masks, for --rerank bar")
    camera_help = "the queries' camera, for --rerank bar-plus (default: from their list or Market-style names)"
    add("--camera", metavar="NAME", help=camera_help)
    add("--combine", action="store_true", help="treat all images as one query, because they show one person")
    add("--json", type=parse_path, metavar="FILE", help="write the matches as JSON")
    add("--html", type=parse_path, metavar="FILE", help="write a page that shows the matches")
    add_hardware_options(add)

    add = add_command(commands, "remove", "retrieval:remove_images", "erase people or images from a gallery")
    target_help = "an identity, or an image or directory that need not exist; the image files are never deleted"
    add("targets", nargs="+", metavar="IDENTITY_OR_PATH", help=target_help)
    add("--gallery", type=parse_path, required=True, metavar="GALLERY", help=gallery_help)

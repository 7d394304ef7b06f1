"""Feature files and slow reference loops for the tests of evaluation."""

import json

import numpy as np
from support import run_cli


def normalize(features):
    return features / np.linalg.norm(features, axis=-1, keepdims=True)


def generate_arrays(seed=0, noise=1.3, query_count=60, gallery_size=180):
    """Return the arrays of a query and a gallery file. The labels do not depend on `seed`."""
    count, labels, rng = query_count + gallery_size, np.random.default_rng(0), np.random.default_rng(seed + 1)
    identities, cameras, tracks, clothes = (labels.integers(1, limit, count) for limit in (11, 4, 3, 3))
    features = rng.normal(size=(11, 16))[identities] + noise * rng.normal(size=(count, 16))
    arrays = {
        "features": (features * rng.uniform(1, 9, (count, 1))).astype(np.float32),
        "masked_features": (features + 0.5 * rng.normal(size=(count, 16))).astype(np.float32),
        "identities": identities,
        "cameras": cameras,
        "tracks": 10 * identities + tracks,
        "clothes": clothes,
        "paths": np.array([f"x/{identities[row]:04}_c{cameras[row]}s1_{row:06}_00.jpg" for row in range(count)]),
    }
    return [
        {name: values[rows] for name, values in arrays.items()} for rows in np.split(np.arange(count), [query_count])
    ]


def save_arrays(directory, sides, prefix=""):
    paths = [directory / f"{prefix}{name}.npz" for name in ("query", "gallery")]
    for path, arrays in zip(paths, sides, strict=True):
        np.savez(path, **arrays)
    return paths


def run_with_json(directory, *arguments):
    run_cli("test", *arguments, "--json", directory / "scores.json")
    return json.loads((directory / "scores.json").read_text())


def score_arrays(directory, sides, *arguments):
    return run_with_json(directory, "--features", *save_arrays(directory, sides), *arguments)


def pool_slowly(arrays, names):
    """Return `arrays` with one row for each combination of the labels `names`."""
    groups = {}
    for row in range(len(arrays["features"])):
        groups.setdefault(tuple(arrays[name][row] for name in names), []).append(row)
    return {
        name: np.array(
            [normalize(values[rows]).mean(0) if "features" in name else values[rows[0]] for rows in groups.values()]
        )
        for name, values in arrays.items()
    }


def compute_distances(query, gallery):
    return -normalize(query["features"]) @ normalize(gallery["features"]).T


def score_slowly(distances, query, gallery, exclusions=("cameras",)):
    """Return each query's AP and the rank of its first true match, or None for both."""
    aps, first_matches = [], []
    for row, identity in enumerate(query["identities"]):
        rank, precisions, first_match = 0, [], None
        for column in np.argsort(distances[row]):
            is_match = gallery["identities"][column] == identity
            if is_match and any(gallery[name][column] == query[name][row] for name in exclusions):
                continue
            rank += 1
            if is_match:
                precisions.append((len(precisions) + 1) / rank)
                first_match = first_match or rank
        aps.append(np.mean(precisions) if precisions else None)
        first_matches.append(first_match)
    return aps, first_matches

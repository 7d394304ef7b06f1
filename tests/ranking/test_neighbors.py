import pytest
import torch
import torch.nn.functional as F
from support import DEVICES

from tlreid_ext.ranking.knn import int8_prefilter, neighbors
from tlreid_ext.ranking.knn.local_search import sort_by_locality
from tlreid_ext.ranking.knn.neighbors import find_neighbors
from tlreid_ext.ranking.knn.queries import FARTHEST, NeighborQuery
from tlreid_ext.ranking.knn.scan import scan_rows
from tlreid_ext.ranking.knn.settings import SearchSettings
from tlreid_ext.ranking.knn.spaces import FeatureSpace
from tlreid_ext.utils.matmul import MAX_INT8_CODE, PackedInt8Linear, get_int8_speedup

QUERIES = [NeighborQuery(9), NeighborQuery(4, "same camera"), NeighborQuery(7, "other cameras"), FARTHEST]
SEARCH = SearchSettings(2 * 400**2)
requires_int8 = pytest.mark.skipif(get_int8_speedup(torch.device("cpu")) == 1, reason="no fast int8 product")


def generate_points(size, width, spread=100.0, seed=0):
    return F.normalize(1 + spread * torch.randn(size, width, generator=torch.Generator().manual_seed(seed)))


def check_exact_search(spread, camera_count, device="cpu"):
    views = [generate_points(1101, 40, spread, seed) for seed in range(2)]
    for view in views:
        view[-40:], view[-50:-40], view[-51] = view[0], -view[1], 0  # the least and the greatest possible distances
    cameras = torch.randint(camera_count, (1101,), generator=torch.Generator().manual_seed(0))
    cameras[:2] = camera_count  # too few to fill a list
    space = FeatureSpace([view.to(device) for view in views], (3, 1))
    actual = find_neighbors(space, QUERIES, cameras.to(device), search=SEARCH)
    similarity = 0.75 * views[0].double() @ views[0].double().T + 0.25 * views[1].double() @ views[1].double().T
    torch.testing.assert_close(actual[3].similarity[:, 0].cpu().double(), similarity.amin(1), rtol=0, atol=1e-6)
    similarity.fill_diagonal_(1)
    is_same = cameras[:, None] == cameras
    for lists, is_allowed in zip(actual, (is_same | True, is_same, ~is_same), strict=False):
        index, masked = lists.index.cpu(), similarity.masked_fill(~is_allowed, -9)
        for values in (masked.gather(1, index.clamp(min=0)), lists.similarity.cpu().double()):
            expected = masked.topk(index.shape[1]).values
            torch.testing.assert_close(values.masked_fill(index < 0, -9), expected, rtol=0, atol=1e-6)
        assert ((index[:, :, None] == index[:, None]).sum(2)[index >= 0] == 1).all()
    assert actual[0].index[:, 0].tolist() == actual[1].index[:, 0].tolist() == list(range(1101))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("spread", "camera_count"), [(100, 3), (0.03, 30)])
def test_float32_search_is_exact(spread, camera_count, device):
    check_exact_search(spread, camera_count, device)


@requires_int8
@pytest.mark.parametrize("extra_count", [0, 12])  # with none, no row is proven
@pytest.mark.parametrize(("spread", "camera_count"), [(100, 3), (0.3, 30), (0.003, 1)])
def test_int8_search_is_exact(monkeypatch, spread, camera_count, extra_count):
    monkeypatch.setattr(neighbors, "plan_prefilter", lambda *_: [query.k + extra_count for query in QUERIES])
    check_exact_search(spread, camera_count)


@requires_int8
def test_int8_product_does_not_saturate():
    signs = torch.tensor([1, -1]).repeat(32)[:, None].expand(64, 4096)
    codes = (MAX_INT8_CODE * signs).to(torch.int8)
    assert torch.equal(PackedInt8Linear(codes, torch.ones(64))(codes), (codes.double() @ codes.double().T).float())


@pytest.mark.parametrize("power", [1, 5])
def test_quantization_error_is_within_its_bound(power):
    points = F.normalize(generate_points(300, 100) ** power)
    points[0] = 0
    codes, scales, offsets, errors = int8_prefilter._Quantizer(FeatureSpace([points]))(slice(None))
    scaled = codes * scales[:, None]
    actual_errors = (scaled @ scaled.T + offsets[:, None] + offsets - points @ points.T).abs()
    assert (actual_errors <= errors[:, None] + errors).all()
    assert errors.max() < 0.02


@pytest.mark.parametrize(("frame_count", "uses_prefilter"), [(1, True), (400, False)])
def test_prefilter_is_not_used_for_near_duplicates(monkeypatch, frame_count, uses_prefilter):
    monkeypatch.setattr(int8_prefilter, "get_int8_speedup", lambda device: 2)
    basis = generate_points(12, 1024)
    tracks = F.normalize(generate_points(12_000 // frame_count, 12) @ basis).repeat_interleave(frame_count, 0)
    space = FeatureSpace([F.normalize(tracks + 0.02 * generate_points(12_000, 12, seed=1) @ basis)])
    plan = int8_prefilter.plan_prefilter(space, [NeighborQuery(21)], None, SEARCH)
    assert (plan is not None) == uses_prefilter


def test_ties_are_ordered_by_index_for_any_tile_size():
    points = torch.eye(4)[torch.randint(4, (300,), generator=torch.Generator().manual_seed(0))]
    expected = (points @ points.T).fill_diagonal_(2).argsort(dim=1, descending=True, stable=True)[:, :90]
    for max_entries in (2 * 48**2, 10**6):
        space, search = FeatureSpace([points]), SearchSettings(max_entries)
        assert torch.equal(find_neighbors(space, [NeighborQuery(90)], search=search)[0].index, expected)
        (buffer,) = scan_rows(space, torch.arange(300), [NeighborQuery(90)], None, search)
        assert torch.equal(buffer.get_lists()[0], expected)


def test_same_camera_search_computes_only_same_camera_tiles(monkeypatch):
    space, tile_sizes = FeatureSpace([generate_points(1200, 8)]), []
    bind_columns = space.bind_columns

    def bind_recording(columns):
        return lambda rows: tile_sizes.append(len(rows) * len(columns)) or bind_columns(columns)(rows)

    monkeypatch.setattr(space, "bind_columns", bind_recording)
    find_neighbors(space, [NeighborQuery(3, "same camera")], torch.arange(1200) % 6, search=SEARCH)
    assert sum(tile_sizes) == 6 * 200**2


def test_sort_by_locality_makes_each_group_consecutive():
    points = torch.arange(600)
    index = (points[:, None] + 100 * torch.arange(6)) % 600  # the groups are the remainders modulo 100
    ordered = sort_by_locality(points[50:], index)
    assert sorted(ordered.tolist()) == list(range(50, 600))
    assert len((ordered % 100).unique_consecutive()) == 100

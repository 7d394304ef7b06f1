"""The safe readers of torch's zip, stream (pre-1.6) and tar formats."""

import io
import os
import pickle
import random
import struct
import tarfile
import tracemalloc
from collections import Counter, OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import STOCK_MODEL, serve_responses

import tlreid_ext
from tlreid_ext import Embedder, UserError
from tlreid_ext.embedding.trained_model import build_network
from tlreid_ext.torchreid_adapter.imports import import_torchreid_module, torchreid
from tlreid_ext.utils.serialization import get_state_dict, load_state_strictly, read_checkpoint

STREAM_HEADER = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))


def serialize(content, zip_format=False, protocol=2):
    buffer = io.BytesIO()
    torch.save(content, buffer, pickle_protocol=protocol, _use_new_zipfile_serialization=zip_format)
    return buffer.getvalue()


@pytest.fixture
def read_checkpoint_bytes(tmp_path):
    def write_and_read(content):
        (tmp_path / "model.pth").write_bytes(content)
        return read_checkpoint(tmp_path / "model.pth")

    return write_and_read


def create_tensors():
    base = torch.arange(24.0).view(2, 3, 4)
    dtypes = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool, torch.complex64)
    return OrderedDict(
        base=base,
        view=base.permute(2, 0, 1)[1:, :, ::2],
        broadcast=torch.ones(1, 2).expand(5, 2),
        scalar=torch.tensor(3),
        empty=torch.empty(0, 3),
        parameter=torch.nn.Parameter(torch.ones(2)),
        **{str(dtype): base[0, 0].to(dtype) for dtype in dtypes},
    )


def encode_python2_string(data):
    return b"U" + bytes([len(data)]) + data


def create_python2_checkpoint(offset=0, shape=(2, 2), strides=(2, 1), count=4):
    """The opcodes that Python 2 writes for {"rank1": np.float32(0.942), "state_dict": OrderedDict(weight=tensor)}."""
    encode_string = encode_python2_string

    def encode_longs(*values):
        return b"".join(b"\x8a\x08" + struct.pack("<q", value) for value in values)

    dtype = b"cnumpy\ndtype\n" + encode_string(b"f4") + b"K\x00K\x01\x87Rq\x01(K\x03" + encode_string(b"<") + b"NNN"
    dtype += b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    scalar = b"cnumpy.core.multiarray\nscalar\n" + dtype + encode_string(np.float32(0.942).tobytes()) + b"\x86R"
    storage = (
        b"(" + encode_string(b"storage") + b"ctorch\nFloatStorage\n" + encode_string(b"94") + encode_string(b"cuda:0")
    )
    storage += encode_longs(count) + b"NtQ"
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + encode_longs(offset)
    tensor += b"(" + encode_longs(*shape) + b"t(" + encode_longs(*strides) + b"t\x89NtR"
    state = b"ccollections\nOrderedDict\n]](" + encode_string(b"weight") + tensor + b"ea\x85R"
    content = b"\x80\x02}(" + encode_string(b"rank1") + scalar + encode_string(b"state_dict") + state + b"u."
    return STREAM_HEADER + content + b"\x80\x02]" + encode_string(b"94") + b"a." + struct.pack("<q4f", 4, 1, 2, 3, 4)


def create_tar_checkpoint():
    """torch 0.1's format, in which torchvision published its ResNets. `bias` is in a view of `weight`'s storage."""
    storages = pickle.dumps(1, 2) + b"\x80\x02K\x01U\x03cpuctorch\nFloatStorage\n\x87."
    storages += struct.pack("<q6f", 6, *range(6)) + pickle.dumps([(2, 1, 3, 3)], 2)
    tensors = pickle.dumps(2, 2)
    tensors += b"\x80\x02K\x0aK\x01ctorch\nFloatTensor\n\x87." + struct.pack("<6q", 2, 2, 3, 3, 1, 0)
    tensors += b"\x80\x02K\x0bK\x02ctorch\nFloatTensor\n\x87." + struct.pack("<4q", 1, 2, 1, 1)
    parameter = b"ctorch.nn.parameter\nParameter\nU\x0210Q\x85R(U\x0210QNN\x88\x89tb"
    content = b"\x80\x02ccollections\nOrderedDict\n)R(U\x06weight" + parameter + b"U\x04biasU\x0211Qu."
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in {"pickle": content, "tensors": tensors, "storages": storages}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize(("zip_format", "protocol"), [(False, 2), (False, 4), (False, 5), (True, 2), (True, 4)])
def test_reader_matches_what_torch_saved(zip_format, protocol, read_checkpoint_bytes):
    builtin_values = {
        "milestones": Counter([3, 3]),
        "set": {1},
        "bytes": b"\xff",
        "size": torch.Size([2]),
        (1, "a"): [None, 2.5],
    }
    arrays = {"rank1": np.float32(0.9), "count": np.int16(3), "cmc": np.asfortranarray(np.eye(2, 3, 1, dtype=">f4"))}
    content = read_checkpoint_bytes(
        serialize({"state_dict": create_tensors(), "plain": builtin_values, **arrays}, zip_format, protocol)
    )
    state = content["state_dict"]
    torch.testing.assert_close(state, create_tensors(), rtol=0, atol=0, check_stride=True)
    assert state["view"].untyped_storage().data_ptr() == state["base"].untyped_storage().data_ptr()
    assert isinstance(state["parameter"], torch.nn.Parameter)
    assert content["plain"] == builtin_values
    for name, expected in arrays.items():
        np.testing.assert_array_equal(content[name], expected)


def test_python2_checkpoint_loads(read_checkpoint_bytes):
    content = read_checkpoint_bytes(create_python2_checkpoint())
    assert content["rank1"] == np.float32(0.942)
    assert content["state_dict"]["weight"].tolist() == [[1, 2], [3, 4]]


def test_tar_checkpoint_loads(read_checkpoint_bytes):
    state = read_checkpoint_bytes(create_tar_checkpoint())
    assert {key: value.tolist() for key, value in state.items()} == {"weight": [[0, 1, 2], [3, 4, 5]], "bias": [4, 5]}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"offset": 1}, "exceed its storage"),
        ({"shape": (3, 2)}, "exceed its storage"),
        ({"strides": (2, 2)}, "exceed its storage"),
        ({"strides": (-2, 1)}, "invalid tensor shape"),
        ({"shape": (1 << 30, 1 << 30), "strides": (0, 0)}, "far larger"),
        ({"count": 1 << 40}, "larger than the file"),
        ({"count": 5}, "wrong size"),
    ],
)
def test_tensor_layout_is_checked_against_storage(layout, message, read_checkpoint_bytes):
    with pytest.raises(UserError, match=message):
        read_checkpoint_bytes(create_python2_checkpoint(**layout))


@pytest.mark.parametrize("zip_format", [False, True])
def test_forbidden_global_is_named_and_not_called(zip_format, read_checkpoint_bytes, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    for value, name in [(DirectoryCreator(), "mkdir"), (torch.nn.ReLU(), "ReLU"), (np.array([None]), "NumPy dtype")]:
        with pytest.raises(UserError, match=f"more than tensors.*{name}"):
            read_checkpoint_bytes(serialize({"extra": value}, zip_format))
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    "opcodes",
    [
        b"Nr\xff\xff\xff\x7f",  # a memo index of 2^31
        b"\x8e" + struct.pack("<Q", 1 << 33),  # 8 GB of bytes
        b"c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R",
        b"})" + b"q\x00h\x00\x86" * 80 + b"Ns",  # a key whose hash takes 2^80 steps
        b"c_codecs\nencode\nq\x00X\x00\x00\x01\x00" + b"x" * 65536 + b"\x85q\x01" + b"h\x00h\x01R" * 10000,
    ],
    ids=["memo", "length", "bytearray", "hash", "copies"],
)
def test_small_file_cannot_cause_large_allocation(opcodes, read_checkpoint_bytes):
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="damaged"):
            read_checkpoint_bytes(STREAM_HEADER + opcodes + b".")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
@pytest.mark.parametrize("file_format", ["stream", "python2", "tar", "zip"])
def test_fuzzed_file_loads_or_raises_one_line(file_format, read_checkpoint_bytes):
    content = {"state_dict": create_tensors(), "rank1": np.float32(0.5), "cmc": np.ones(2), "label": np.str_("a")}
    original = {
        "stream": serialize(content),
        "python2": create_python2_checkpoint(),
        "tar": create_tar_checkpoint().rstrip(b"\0"),
        "zip": serialize(content, zip_format=True),
    }[file_format]
    rng, messages = random.Random(0), []
    positions = [index for index, byte in enumerate(original) if byte]
    for _ in range(200):
        corrupted, position = bytearray(original), rng.choice(positions)
        replacement = rng.choice([b"\xff" * 4, rng.randbytes(1), rng.randbytes(8), b""])
        corrupted[position : position + rng.choice([len(replacement), 1, len(original)])] = replacement
        try:
            state = get_state_dict(read_checkpoint_bytes(corrupted))
        except UserError as error:
            messages.append(str(error))
        else:  # no format has a checksum over all its bytes, but every tensor must be readable
            assert all(tensor.clone().numel() <= 1 << 24 for tensor in state.values())
    assert len(messages) > 100
    assert all("model.pth" in message and len(message.splitlines()) == 1 for message in messages)


def test_every_truncation_is_rejected(read_checkpoint_bytes):
    content = create_python2_checkpoint()
    for size in range(len(content)):
        with pytest.raises(UserError, match="damaged"):
            read_checkpoint_bytes(content[:size])


@pytest.fixture(scope="module")
def osnet_state():
    return build_network(STOCK_MODEL, 7).state_dict()


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_wrapped_state_dict_loads(prefix):
    source, target = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    state = get_state_dict({"model": {prefix + key: value for key, value in source.state_dict().items()}, "epoch": 1})
    load_state_strictly(torch.nn.ModuleDict({"_orig_mod": target}) if prefix else target, state, "checkpoint")
    assert torch.equal(target.weight, source.weight)


def test_concurrent_loads_leave_torch_allowlist_unchanged(osnet_state, tmp_path):
    torch.save({"state_dict": osnet_state, "rank1": np.float32(0.5)}, tmp_path / "model.pth")
    registered_globals = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        with ThreadPoolExecutor(4) as pool:
            embedders = list(pool.map(lambda _: Embedder.load(tmp_path / "model.pth", STOCK_MODEL), range(8)))
        assert torch.serialization.get_safe_globals() == []
    finally:
        torch.serialization.add_safe_globals(registered_globals)
    assert len({embedder.model.fingerprint for embedder in embedders}) == 1


def test_torchreid_loaders_read_stream_format(osnet_state, tmp_path, monkeypatch):
    torch_load = torch.load
    tlreid_ext.register()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    path = tmp_path / "checkpoints" / f"{STOCK_MODEL}_imagenet.pth"
    path.parent.mkdir()
    path.write_bytes(serialize(osnet_state))
    loaded = build_network(STOCK_MODEL, 7)
    torchreid.utils.load_pretrained_weights(loaded, str(path))
    extractor = torchreid.utils.FeatureExtractor(STOCK_MODEL, str(path), device="cpu", verbose=False)
    for model in (loaded, extractor.model, torchreid.models.build_model(STOCK_MODEL, 7, pretrained=True)):
        assert torch.equal(model.conv1.conv.weight, osnet_state["conv1.conv.weight"])
    assert torchreid.utils.load_checkpoint(str(path)).keys() == osnet_state.keys()
    assert torch.load is torch_load
    assert torch.utils.model_zoo.load_url is torch.hub.load_state_dict_from_url


def test_model_zoo_downloads_stream_format_once(tmp_path, monkeypatch):
    tlreid_ext.register()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    expected = torch.rand(64, 3, 3, 3)
    with serve_responses(serialize({"features.0.weight": expected})) as (url, requests):
        monkeypatch.setitem(
            import_torchreid_module("models.squeezenet").model_urls, "squeezenet1_1", f"{url}/squeezenet.pth"
        )
        for _ in range(2):
            assert torch.equal(torchreid.models.build_model("squeezenet1_1", 3).features[0].weight, expected)
    assert requests == ["/squeezenet.pth"]

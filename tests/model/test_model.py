import re

import pytest
import torch
from safetensors.torch import save_file
from support import load_state_dict
from swin_support import use_narrow_swin
from torchvision.transforms import functional as TF

import tlreid_ext
from tlreid_ext import Embedder, UserError
from tlreid_ext.data.images import list_images, read_image
from tlreid_ext.model.backbone import ARCHITECTURES, build_swin, load_swin
from tlreid_ext.model.preprocessing import Preprocessing
from tlreid_ext.torchreid_adapter.imports import torchreid

LITE_MODEL = "tl_transnet_lite"


def build_model(name=LITE_MODEL, class_count=5, loss="softmax"):
    tlreid_ext.register()
    return torchreid.models.build_model(name, class_count, loss=loss, pretrained=False)


@pytest.mark.parametrize(
    ("name", "parameter_millions"),
    [
        ("tl_transnet", 89),
        ("tl_transnet_small", 50),
        ("tl_transnet_tiny", 29),
        (LITE_MODEL, 29),
        (f"{LITE_MODEL}_tall", 29),
    ],
)
def test_each_name_builds_its_swin(name, parameter_millions):
    with torch.device("meta"):
        model = build_model(name)
    assert round(sum(p.numel() for p in model.parameters()) / 1e6) == parameter_millions
    assert model.classifier.bias is None


def test_model_implements_torchreid_interface():
    model, images = build_model(), torch.randn(2, 3, 128, 64)
    assert model(images).shape == (2, 5)
    model.loss = "triplet"
    assert [output.shape for output in model(images)] == [(2, 5), (2, 2048)]
    assert torch.nn.DataParallel(model).eval()(images).shape == (2, 2048)
    assert model(images, return_featuremaps=True).shape == (2, 768, 4, 2)

    optimizer = torchreid.optim.build_optimizer(model, staged_lr=True, new_layers=["neck", "classifier"])
    assert sum(len(group["params"]) for group in optimizer.param_groups) == len(list(model.parameters()))
    torchreid.utils.open_specified_layers(model, ["classifier"])
    assert [name for name, p in model.named_parameters() if p.requires_grad] == ["classifier.weight"]


@pytest.mark.parametrize("size", [(256, 128), (250, 125)])
def test_state_dict_stores_training_size_and_normalization(size, dataset):
    model, custom = build_model(), Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.3, 0.4, 0.5))
    model.input.fed = custom
    model(torch.randn(2, 3, 96, 48))
    loaded = build_model()
    loaded.load_state_dict(model.state_dict())
    assert loaded.input.trained == Preprocessing((96, 48), custom.mean, custom.std)

    image, stock = TF.to_tensor(read_image(list_images(dataset.query)[0]))[None], Preprocessing()
    with torch.no_grad():
        expected = model.eval()(TF.normalize(TF.resize(image, [96, 48]), custom.mean, custom.std))
        actual = loaded.eval()(TF.normalize(TF.resize(image, list(size)), stock.mean, stock.std))
    assert torch.cosine_similarity(actual, expected) > 0.995


def test_stock_feature_extractor_matches_embedder(lite_weights, dataset):
    tlreid_ext.register()
    paths = [str(path) for path in list_images(dataset.query)[:3]]
    stock = torchreid.utils.FeatureExtractor(LITE_MODEL, str(lite_weights), device="cpu")(paths)
    assert torch.cosine_similarity(stock, torch.from_numpy(Embedder.load(lite_weights, flip=False)(paths))).min() > 0.99
    with pytest.raises(UserError, match="no weights file"):
        torchreid.utils.FeatureExtractor(LITE_MODEL, "mistyped.pth", device="cpu")


def test_stock_loading_into_tl_transnet_is_strict(lite_weights, tmp_path, capsys):
    model = build_model(class_count=10)
    torchreid.utils.load_pretrained_weights(model, str(lite_weights))
    assert "the classifier is new" in capsys.readouterr().out
    assert torch.equal(model.neck[0].weight, load_state_dict(lite_weights)["neck.0.weight"])
    torch.save({"neck.0.weight": model.neck[0].weight}, tmp_path / "partial.pth")
    with pytest.raises(UserError, match="does not fit"):
        torchreid.utils.load_pretrained_weights(model, str(tmp_path / "partial.pth"))


def convert_to_transformers_keys(state):
    """Convert timm's state dict keys to those of Hugging Face transformers."""
    renames = [
        (r"^patch_embed\.proj", "embeddings.patch_embeddings.projection"),
        (r"^patch_embed", "embeddings"),
        (r"^norm", "layernorm"),
        (r"^layers\.(\d)\.downsample", lambda match: f"layers.{int(match[1]) - 1}.downsample"),
        (r"^layers", "encoder.layers"),
        ("norm1", "layernorm_before"),
        ("norm2", "layernorm_after"),
        (r"attn\.proj", "attention.output.dense"),
        ("attn", "attention.self"),
        (r"mlp\.fc1", "intermediate.dense"),
        (r"mlp\.fc2", "output.dense"),
    ]
    for key, value in state.items():
        for pattern, name in renames:
            key = re.sub(pattern, name, key)
        parts = zip(("query", "key", "value"), value.chunk(3), strict=True) if "qkv" in key else [("", value)]
        yield from ((f"swin.{key.replace('qkv', name)}", part.clone()) for name, part in parts)


@use_narrow_swin()
def test_local_backbone_loads_strictly(tmp_path):
    source, target = (build_swin(ARCHITECTURES["tl_transnet_tiny"], pretrained=False) for _ in range(2))
    save_file(dict(convert_to_transformers_keys(source.state_dict())), tmp_path / "swin.safetensors")
    load_swin(target, tmp_path / "swin.safetensors")
    torch.testing.assert_close(target.state_dict(), source.state_dict())
    with pytest.raises(UserError, match="does not fit"):
        load_swin(build_swin(ARCHITECTURES["tl_transnet_small"], pretrained=False), tmp_path / "swin.safetensors")

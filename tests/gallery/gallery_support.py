"""Galleries whose model is one linear layer, for tests that need no trained network."""

import torch
from torch import nn

from tlreid_ext import Embedder, Gallery
from tlreid_ext.embedding.trained_model import TrainedModel
from tlreid_ext.model.preprocessing import Preprocessing


def create_linear_embedder(width=24, calibration=None, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(192, width))
    model = TrainedModel(network, "linear", Preprocessing((32, 32)), flip=False, calibration=calibration)
    return Embedder(model, precision="fp32", **options)


def create_feature_gallery(directory, features, calibration=None, **labels):
    gallery = Gallery.create(directory, create_linear_embedder(features.shape[1], calibration))
    gallery.add_features(features, **labels)
    return gallery

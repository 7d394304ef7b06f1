"""A cheap Swin for tests whose result does not depend on the backbone's width."""

from functools import partial
from unittest import mock

import timm


def use_narrow_swin():
    """Return a context or decorator in which every Swin has its usual blocks, and 24 channels in the first stage."""
    return mock.patch.object(timm, "create_model", partial(timm.create_model, embed_dim=24, num_heads=(1, 2, 4, 8)))

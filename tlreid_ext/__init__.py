"""TL-TransNet, background adaptation re-ranking and exact sparse re-ranking for torchreid.

Names are imported on first use, so that ``import tlreid_ext`` costs nothing.
"""

import lazy_loader

__version__ = "0.4.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

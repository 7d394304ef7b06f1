"""The command `download`."""

from argparse import Namespace

from ..data.market_download import TERMS, URL, download_market1501
from ..utils.log import logger


def download_dataset(options: Namespace) -> None:
    logger.info(TERMS)
    logger.info(f"Ready in {download_market1501(options.root, options.url or URL)}")

"""The log's format, for the processes that Stoker owns."""

import logging


def set_up_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("stoker").setLevel(logging.INFO)

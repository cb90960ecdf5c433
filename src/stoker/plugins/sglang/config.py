"""What SGLang is told of a model: that it is a plain one, with full attention in one layer.

Given the real config, SGLang would choose GPU kernels by the architecture and the quantisation,
take back pages that leave a window, and build Mamba pools and image processors of its own.
"""

from pathlib import Path
from typing import Any

from sglang.srt.configs.model_config_parser_registry import ModelConfigParserBase

from stoker.plugins.plain_config import plain_config
from stoker.plugins.runner import read_config

PARSER = "stoker"


class PlainConfigParser(ModelConfigParserBase):
    def parse(
        self, model: str | Path, trust_remote_code: bool, revision: str | None = None, **_: Any
    ) -> Any:
        return plain_config(read_config(str(model), revision))

"""The entry point that vLLM calls in each of its processes."""

import logging
from functools import cache
from typing import Any

import wrapt
from vllm import ModelRegistry
from vllm.transformers_utils import config as parsers
from vllm.transformers_utils.config_parser_base import ConfigParserBase

from mrope.integrations.vllm.adapters import guard_adapters
from mrope.integrations.vllm.checkpoint import ARCHITECTURES, PREFIX, prepare_config


@cache
def register() -> None:
    """Our classes get names of their own, which only a checkpoint with a stored scheme is given."""
    for name in ARCHITECTURES.values():
        # By name, since importing a model would start CUDA before vLLM forks.
        ModelRegistry.register_model(PREFIX + name, f"{__package__}.models:{PREFIX}{name}")
    _wrap_config_parser()
    wrapt.register_post_import_hook(guard_adapters, "vllm.lora.worker_manager")


def _wrap_config_parser() -> None:
    earlier = parsers.get_config_parser("hf")

    class Parser(ConfigParserBase):
        def parse(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            document, config = earlier.parse(*args, **kwargs)
            prepare_config(config, document)
            return document, config

    # vLLM would warn every user, of any model, that its parser is overwritten.
    logger = logging.getLogger(parsers.__name__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        parsers.register_config_parser("hf")(Parser)
    finally:
        logger.disabled = was_disabled

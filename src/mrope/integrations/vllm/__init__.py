"""The vLLM plug-in. Only `plugin.py` and `models.py` import vLLM, and only vLLM imports them."""

"""The releases of transformers that we support, for the features that need it."""

import re
from types import ModuleType

OLDEST, TOO_NEW = (5, 17), (6, 0)


def require_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this needs transformers; install it with: pip install 'mrope[hf]'") from error
    release = tuple(int(part) for part in re.findall(r"\d+", transformers.__version__)[:2])
    if not OLDEST <= release < TOO_NEW:
        raise ImportError(
            f"mrope supports transformers from {OLDEST[0]}.{OLDEST[1]} and below {TOO_NEW[0]}; got "
            f"{transformers.__version__}. Install one with: pip install 'mrope[hf]'"
        )
    return transformers

"""Reading JSON while `torch.compile` traces. Only tracing imports this, since it imports the compiler."""

import json
from typing import Any

from torch.compiler import assume_constant_result


@assume_constant_result
def loads(text: str) -> Any:
    return json.loads(text)

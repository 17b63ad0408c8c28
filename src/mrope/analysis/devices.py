"""The device that a command runs on: the one asked for, or else a GPU if there is one."""

import torch


def read_device(device: torch.device | str | None) -> torch.device:
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cuda", *cards, "cpu"] if cards else ["cpu"]
    if device is not None and str(device) not in known:
        raise ValueError(f"device must be one of this machine's, {', '.join(known)}; got {str(device)!r}")
    return torch.device(device or known[0])

"""The devices whose kernel could not start or failed its check."""

import warnings

import torch

_given_up: set[torch.device] = set()


def give_up(device: torch.device, reason: str) -> None:
    """Leave `device` to the reference from now on, and say so once."""
    if device not in _given_up:
        _given_up.add(device)
        warnings.warn(f"mrope uses its slower reference on {device}: {reason}", stacklevel=2)


def has_given_up(device: torch.device) -> bool:
    return device in _given_up

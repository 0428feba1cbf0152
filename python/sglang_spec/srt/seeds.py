"""The seeds of the noise that a request's tokens are drawn with."""

import hashlib
import itertools
from typing import Any

import torch

_unseeded = itertools.count()


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed_of(req: Any) -> int:
    """One that the request lacks is made up, alike on every rank."""
    if "noise_seed" not in req.__dict__:
        seed = req.sampling_params.sampling_seed
        if seed is None:
            seed = digest(torch.initial_seed(), next(_unseeded), req.rid)
        req.noise_seed = seed % 2**63
    return int(req.noise_seed)

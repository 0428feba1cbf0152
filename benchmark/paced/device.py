"""What a step would cost on the GPU that the rig stands in for."""

import msgspec

from .language import HIT_RATE

_LONGEST_CHAIN = 15


class Device(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A roofline, and what launching a step costs the host."""

    fixed_s: float
    read_s: float  # of the weights
    row_s: float
    key_s: float  # a sequence's keys are read once, however many rows it has
    launch_s: float  # the host's, to fill a graph's buffers, plan its attention and replay it
    mask_s: float  # what FlashInfer's plan for a mask adds to that, once the device has stopped
    prefill_s: float = 0.0  # the host's for a prefill, which it launches layer by layer
    scale: float = 1.0  # of the device's times
    backend: str = "flashinfer"  # one of `BACKENDS`

    def step_s(self, rows: int, keys: float) -> float:
        return self.scale * (self.fixed_s + max(self.read_s, rows * self.row_s) + keys * self.key_s)

    def token_s(self, batch: int, context: float) -> float:
        """Plain decoding with no host time at all, which SGLang's overlap scheduler aims at."""
        return self.step_s(batch, batch * context)


def local_rival(target: Device, drafter: Device, batch: int, context: float) -> tuple[float, int]:
    """The speedup of SGLang's STANDALONE with no host time, and the chain length that gives it."""

    def speedup(chain: int) -> float:
        tokens = (1 - HIT_RATE ** (chain + 1)) / (1 - HIT_RATE)
        verify_s = target.step_s(batch * (chain + 1), batch * context)
        round_s = verify_s + chain * drafter.token_s(batch, context)
        return tokens * target.token_s(batch, context) / round_s

    return max((speedup(chain), chain) for chain in range(1, _LONGEST_CHAIN + 1))


def best_beside_users(
    target: Device, drafter: Device, batch: int, context: float, share: float = 0.1
) -> float:
    """The speedup from chains whose rows get that share of the drafter's time, with no host time,
    no wait, and no row drafted for an outcome that does not come."""
    row_s = drafter.scale * context * drafter.key_s

    def speedup(chain: int) -> float:
        tokens = (1 - HIT_RATE ** (chain + 1)) / (1 - HIT_RATE)
        verify_s = target.step_s(batch * (chain + 1), batch * context)
        served = min(1, share * verify_s / (batch * max(chain, tokens) * row_s))
        return (1 + served * (tokens - 1)) * target.token_s(batch, context) / verify_s

    return max(map(speedup, range(1, _LONGEST_CHAIN + 1)))


# Qwen3-32B and Qwen3-0.6B on an H200, from the public specifications of all three. The
# prefill's launch is as measured beside an H100.
TARGET = Device(2.56e-3, read_s=16.7e-3, row_s=108e-6, key_s=68e-9, launch_s=3e-4, mask_s=4e-4)
DRAFTER = Device(
    1.12e-3, read_s=0.31e-3, row_s=2e-6, key_s=30e-9, launch_s=3e-4, mask_s=4e-4, prefill_s=6e-3
)

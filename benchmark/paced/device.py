"""What a step would cost on the GPU that the rig stands in for."""

import msgspec

from sglang_spec.policy.cost import FORMAT_VERSION, Profile


class Device(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A roofline. It leaves out kernel launches and a real vocabulary."""

    fixed_s: float
    read_s: float  # of the weights
    row_s: float
    key_s: float  # a sequence's keys are read once, however many rows it has
    context: int = 1000  # tokens that each sequence is charged for, beyond those that it has
    scale: float = 1.0
    backend: str = "unpadded"  # one of `BACKENDS`

    def step_s(self, rows: int, sequences: int, keys: int) -> float:
        keys += sequences * self.context
        return self.scale * (self.fixed_s + max(self.read_s, rows * self.row_s) + keys * self.key_s)

    def alone_s(self, batch: int, prompt: int, tokens: int) -> float:
        """Plain decoding with no host time at all, which SGLang's overlap scheduler aims at."""
        steps = (self.step_s(batch, batch, batch * (prompt + n)) for n in range(1, tokens))
        return self.step_s(batch * prompt, batch, batch * prompt) + sum(steps)

    def profile(self) -> Profile:
        """What a server would measure, if its host took no time."""
        bend = max(2, round(self.read_s / self.row_s))
        rows, key_s = [1, bend, 4 * bend], self.scale * self.key_s
        seconds = [self.step_s(count, 0, 0) for count in rows]
        return Profile(FORMAT_VERSION, {}, rows, seconds, self.context * key_s, key_s, 0.0)


# Qwen3-32B and Qwen3-0.6B on an H200, from the public specifications of all three.
TARGET = Device(fixed_s=2.56e-3, read_s=16.7e-3, row_s=108e-6, key_s=68e-9)
DRAFTER = Device(fixed_s=1.12e-3, read_s=0.31e-3, row_s=2e-6, key_s=30e-9)

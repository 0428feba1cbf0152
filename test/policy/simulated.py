"""Made-up servers for the clock of `simulation/`. Every speed here is simulated."""

from policy.simulation.language import Language
from policy.simulation.plain import PlainTarget
from policy.simulation.scenario import Scenario, Workload, linear_profile
from policy.simulation.target import Target

from sglang_spec.config.options import Options
from sglang_spec.policy.cost import FORMAT_VERSION, Profile

PLAIN_S, GPU_PLAIN_S = 0.2, 0.02


def profile(rows, seconds, per_request_s=0.0, per_key_s=0.0, per_pair_s=0.0):
    return Profile(FORMAT_VERSION, {}, rows, seconds, per_request_s, per_key_s, per_pair_s)


# Bound by memory up to four rows, and by compute from eight on.
KNEE = profile([1, 4, 8, 64], [PLAIN_S, PLAIN_S, 0.3, 2.4])
# A large and a small model on a GPU, where that holds up to 128 rows.
GPU_TARGET = profile([1, 128, 1024], [GPU_PLAIN_S, GPU_PLAIN_S, 0.12])
GPU_DRAFTER = profile([1, 128, 1024], [0.002, 0.0022, 0.005], per_request_s=2.5e-5)


def scenario(users=1, *, hit_rate=0.75, draft_step_s=0.015, options=None, **changes):
    fields = {
        "target": KNEE,
        "drafter": linear_profile(draft_step_s, draft_step_s / 8),
        "language": Language(hit_rate),
        "workload": Workload(users, ((40, 200),)),
        "options": Options(**options or {}),
        "tokens": 300,
    }
    return Scenario(**fields | changes)


def gpu_scenario(users=1, **changes):
    fields = {"target": GPU_TARGET, "drafter": GPU_DRAFTER, "round_trip_s": 0.0005}
    return scenario(users, **fields | {"backend": "padded"} | changes)


def speedup(server):
    return server.run().tokens_per_s / PlainTarget(server.scenario).run().tokens_per_s


def play(target, rounds):
    """Gives the speed of these rounds, and the share of them that waited for drafts."""
    totals, counters = target.totals, target.stats.counters
    tokens, seconds, waits = totals.tokens, totals.seconds, 0
    for _ in range(rounds):
        waited_s = counters["round_seconds", "wait"]
        target.turn()
        waits += counters["round_seconds", "wait"] > waited_s
    return (totals.tokens - tokens) / (totals.seconds - seconds), waits / rounds


class Misled(Target):
    """While `wrong` is set, its drafter is sure of a token that never comes."""

    wrong = True

    def prefill(self, new, seconds):
        lie = [(7, 0.95), (8, 0.0), (9, 0.0), (10, 0.0)]
        for script in new:
            script.candidates = lambda *at, honest=script.candidates: (
                lie if self.wrong else honest(*at)
            )
        super().prefill(new, seconds)

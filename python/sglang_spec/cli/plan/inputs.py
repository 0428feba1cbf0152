"""Turns the command line into scenarios. A flag wins over a recording, and that over a name."""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.plan.names import Named
from sglang_spec.cli.plan.recording import Measurement, drafter_profile, read_measurements
from sglang_spec.config.declare import ConfigError, number
from sglang_spec.config.live import changed
from sglang_spec.config.options import DEFAULT_NUM_STEPS, MAX_DRAFT_TOKENS, Options
from sglang_spec.policy.cost import CASCADE_WIDTH, Profile, read_profile
from sglang_spec.policy.estimate.predict import Sides, fit_hit_rate
from sglang_spec.policy.estimate.profiles import linear, scaled
from sglang_spec.policy.estimate.rounds import HIT_RATE, Alone, Backend, Lengths, Scenario

CPU_ROW_SHARE, GPU_ROW_SHARE = 1 / 8, 1 / 128  # of a draft step, if not known
MAX_DRIFT = 3.0  # beyond this, step times are not of the server that was recorded
_CPU_ATTENTION = "sglang_spec_cpu"
_BACKENDS: dict[str, Backend] = {_CPU_ATTENTION: "cpu"}
_BACKENDS |= dict.fromkeys(("flashinfer", "fa3", "fa4"), "packed")
_TREE_ATTENTION = (_CPU_ATTENTION, "flashinfer", "triton")


class Inputs:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.measurements = read_measurements(args.results) if args.results else []
        prompt, answer = self.measurements[-1].lengths if self.measurements else (256, 128)
        self.lengths = Lengths(args.prompt_tokens or prompt, args.answer_tokens or answer)
        self._named = Named(args, self.lengths)
        self.target = _read(args.profile) if args.profile else self._named.target()
        self.gpus = self._from_key("tp_size", 1, 1, 4096)
        attention = self.target.key.get("attention", _CPU_ATTENTION)
        self.backend: Backend = args.backend or _BACKENDS.get(attention, "padded")
        self.drafter = (given := self._drafter()) or self._named.drafter(1)
        self._local_drafter = given or self._named.drafter(self.gpus)
        width = self._from_key("width", DEFAULT_NUM_STEPS + 1, 2, MAX_DRAFT_TOKENS)
        is_cascade = args.profile and not args.backend and attention == "fa3"
        self._tree_width = CASCADE_WIDTH if is_cascade and width >= CASCADE_WIDTH else 1
        has_trees = args.backend or attention in _TREE_ATTENTION or self._tree_width > 1
        self._options = Options(
            role="target",
            num_steps=min(DEFAULT_NUM_STEPS, width - 1),
            num_draft_tokens=width,
            tree="on" if has_trees else "off",
            max_batch_size=args.draft_batch_size,
            tenant_slowdown=args.spectre_tenant_slowdown,
        )
        self.drift = self._drift()
        self.target = scaled(self.target, self.drift)
        self.acceptance: dict[str, tuple[float, float]] = {}  # by the setting of lookup
        self.fitted_on: list[Measurement] = []

    def steady(self, settings: Mapping[str, object], users: int, round_trip_s: float) -> Sides:
        """Requests for which there is no KV wait."""
        ours = self._scenario(settings, "--variant", self._named.running(users))
        ours = replace(ours, round_trip_s=round_trip_s, tenants=self._args.draft_users)
        return self._with_rival(ours, self._named.running(users, with_drafter=True))

    def replay(self, measurement: Measurement) -> Sides:
        return self._with_rival(self._recorded(measurement), measurement.users)

    def _with_rival(self, ours: Scenario, batch: int) -> Sides:
        """Lookup adds to the acceptance, so runs with it and without are fitted apart."""
        if (lookup := ours.options.lookup) not in self.acceptance:
            self.acceptance[lookup] = self._fit(lookup)
        hit_rate, lookup_share = self.acceptance[lookup]
        ours = replace(ours, hit_rate=hit_rate, lookup_share=lookup_share)
        return Sides(ours, replace(ours, drafter=self._local_drafter, batch=batch))

    def _recorded(self, m: Measurement) -> Scenario:
        ours = self._scenario(m.settings, f"{self._args.results}, {m.arm}", m.users)
        return replace(ours, lengths=m.lengths, drafters=m.drafters, round_trip_s=m.round_trip_s)

    def _scenario(self, settings: Mapping[str, object], source: str, batch: int) -> Scenario:
        try:
            options = changed(self._options, settings)
        except ConfigError as error:
            raise CommandError(f"{source}: {error}") from None
        scenario = Scenario(self.target, self.drafter, options, self.backend, batch, self.lengths)
        scenario = replace(scenario, drafters=self._args.drafters, host_s=self._args.host_us / 1e6)
        interference = max((m.interference for m in self.measurements), default=0.0)
        return replace(scenario, interference=interference, tree_width=self._tree_width)

    def _fit(self, lookup: str) -> tuple[float, float]:
        """The hit rate, and lookup's share of the hits."""
        args = self._args
        drafted = [m for m in self.measurements if m.total("draft_tokens.accepted")]
        alike = [m for m in drafted if m.settings.get("lookup", "on") == lookup] or drafted
        share = args.lookup_share
        if share is None:
            share = alike[0].lookup_share if alike else 0.0
        if args.hit_rate or not args.results:
            return args.hit_rate or HIT_RATE, share
        if not alike:
            raise CommandError(f"No run in {args.results} verified a draft: give --hit-rate.")
        self.fitted_on.append(alike[0])
        scenario = replace(self._recorded(alike[0]), lookup_share=share)
        return fit_hit_rate(scenario, alike[0].accept_length or 1.0), share

    def _drafter(self) -> Profile | None:
        args = self._args
        if args.draft_profile:
            return _read(args.draft_profile)
        if (step_ms := args.draft_step_ms) is not None:
            given = args.draft_row_ms
            share = CPU_ROW_SHARE if self.backend == "cpu" else GPU_ROW_SHARE
            row_ms = step_ms * share if given is None else given
            return linear(step_ms / 1e3, row_ms / 1e3)
        return drafter_profile(self.measurements)

    def _from_key(self, name: str, default: int, low: int, high: int) -> int:
        try:
            return int(number(int, low, high)(self.target.key.get(name, str(default))))
        except ValueError as error:
            raise CommandError(f"{self._args.profile}: key.{name}: {error}.") from None

    def _drift(self) -> float:
        """A profile has the fastest of a few steps, without the scheduler's work between them."""
        for m in self.measurements:
            if m.plain_tokens_per_s:
                drift = m.plain_batch * Alone(self._recorded(m)).plain.rate / m.plain_tokens_per_s
                if not 1 / MAX_DRIFT < drift < MAX_DRIFT:
                    took = f"Plain steps in {self._args.results} took {drift:.2g} times as long"
                    raise CommandError(f"{took} as expected: give the profile of that target.")
                return drift
        return 1.0


def _read(path: Path) -> Profile:
    try:
        return read_profile(path.read_bytes())
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise CommandError(f"{path} is not a usable cost profile: {error}.") from None

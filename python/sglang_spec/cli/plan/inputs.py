"""Turns the command line, a cost profile and a recording into scenarios."""

import argparse
import dataclasses
from collections.abc import Mapping
from pathlib import Path

from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.plan import recording
from sglang_spec.cli.plan.recording import Measurement
from sglang_spec.config.declare import ConfigError, number
from sglang_spec.config.live import changed
from sglang_spec.config.options import DEFAULT_NUM_STEPS, MAX_DRAFT_TOKENS, Options
from sglang_spec.policy.cost import Profile, read_profile
from sglang_spec.policy.simulation.language import Language
from sglang_spec.policy.simulation.plain import PlainTarget
from sglang_spec.policy.simulation.predict import fit
from sglang_spec.policy.simulation.scenario import (
    Backend,
    Scenario,
    Workload,
    linear_profile,
    scaled,
)

DEFAULT_PROMPT_TOKENS, DEFAULT_ANSWER_TOKENS = 256, 128
ROW_SHARE = {"cpu": 1 / 8, "padded": 1 / 128, "ragged": 1 / 128}  # of a draft step, if not known
MAX_DRIFT = 3.0  # beyond this, a profile is not of the server that was recorded
_CPU_ATTENTION = "sglang_spec_cpu"


class Inputs:
    """What is given as an option wins over what was recorded."""

    def __init__(self, args: argparse.Namespace) -> None:
        if args.hit_rate is None and args.results is None:
            raise CommandError("Give the acceptance: --results FILE, or --hit-rate.")
        self._args, self.target = args, _read(args.profile)
        on_cpu = self.target.key.get("attention", _CPU_ATTENTION) == _CPU_ATTENTION
        self.backend: Backend = args.backend or ("cpu" if on_cpu else "padded")
        self.measurements = recording.read_measurements(args.results) if args.results else []
        self.drafter = self._drafter()
        self.languages: dict[str, Language] = {}  # by the setting of lookup
        self.fitted_on: list[Measurement] = []
        self._options = self._launch_options()
        for measurement in self.measurements:
            self.options(measurement.settings, f"{args.results}, arm {measurement.arm}")
        self.drift = self._drift()
        self.target = scaled(self.target, self.drift)

    def options(self, settings: Mapping[str, object], source: str) -> Options:
        try:
            return changed(self._options, settings)
        except ConfigError as error:
            raise CommandError(f"{source}: {error}") from None

    def steady(self, options: Options, users: int, round_trip_s: float) -> Scenario:
        args, recorded = self._args, [m.workload for m in self.measurements]
        lengths = tuple(
            (args.prompt_tokens or prompt, args.answer_tokens or answer)
            for prompt, answer in (
                recorded[-1].lengths
                if recorded
                else [(DEFAULT_PROMPT_TOKENS, DEFAULT_ANSWER_TOKENS)]
            )
        )
        scenario = self._scenario(options, Workload(users, lengths), round_trip_s, args.drafters)
        language = self._language(options.lookup)
        return dataclasses.replace(scenario, language=language, tenants=args.draft_users)

    def replay(self, measurement: Measurement) -> Scenario:
        scenario = self._recorded(measurement)
        return dataclasses.replace(scenario, language=self._language(scenario.options.lookup))

    def _recorded(self, m: Measurement) -> Scenario:
        options = self.options(m.settings, m.arm)
        return self._scenario(options, m.workload, m.round_trip_s, m.drafters)

    def _scenario(
        self, options: Options, workload: Workload, round_trip_s: float, drafters: int
    ) -> Scenario:
        args = self._args
        return Scenario(
            self.target,
            self.drafter,
            Language(0.5),
            workload,
            options,
            self.backend,
            drafters,
            round_trip_s,
            args.host_us / 1e6,
            args.tokens,
            args.seed,
        )

    def _language(self, lookup: str) -> Language:
        """Lookup adds to the acceptance, so runs with it and without are fitted apart."""
        if lookup not in self.languages:
            self.languages[lookup] = self._fit(lookup)
        return self.languages[lookup]

    def _fit(self, lookup: str) -> Language:
        args = self._args
        drafted = [m for m in self.measurements if m.drafted_rounds > 0]
        alike = [m for m in drafted if m.settings.get("lookup", "on") == lookup] or drafted
        share = args.lookup_share
        if share is None:
            share = alike[0].lookup_share if alike else 0.0
        if args.hit_rate is not None:
            return Language(args.hit_rate, share)
        if not alike:
            raise CommandError(f"No run in {args.results} verified a draft: give --hit-rate.")
        self.fitted_on.append(alike[0])
        scenario = dataclasses.replace(self._recorded(alike[0]), language=Language(0.5, share))
        return fit(scenario, alike[0].accepted_per_draft)

    def _drafter(self) -> Profile:
        args = self._args
        if args.draft_row_ms is not None and args.draft_step_ms is None:
            raise CommandError("--draft-row-ms needs --draft-step-ms.")
        if args.draft_profile:
            return _read(args.draft_profile)
        if (step_ms := args.draft_step_ms) is not None:
            given = args.draft_row_ms
            row_ms = step_ms * ROW_SHARE[self.backend] if given is None else given
            return linear_profile(step_ms / 1e3, row_ms / 1e3)
        if profile := recording.drafter_profile(self.measurements):
            return profile
        raise CommandError(
            "Give the drafter's speed: --draft-step-ms, --draft-profile, or --results of a "
            "benchmark that watched the drafter."
        )

    def _launch_options(self) -> Options:
        try:
            text = self.target.key.get("width", str(DEFAULT_NUM_STEPS + 1))
            width = int(number(int, 2, MAX_DRAFT_TOKENS)(text))
        except ValueError as error:
            raise CommandError(f"{self._args.profile}: key.width: {error}.") from None
        return Options(
            role="target",
            num_steps=min(DEFAULT_NUM_STEPS, width - 1),
            num_draft_tokens=width,
            max_batch_size=self._args.draft_batch_size,
            tenant_slowdown=self._args.spectre_tenant_slowdown,
        )

    def _drift(self) -> float:
        """A profile has the fastest of a few steps, without the scheduler's work between them."""
        for m in self.measurements:
            if m.plain_tokens_per_s:
                drift = PlainTarget(self._recorded(m)).run().tokens_per_s / m.plain_tokens_per_s
                if not 1 / MAX_DRIFT < drift < MAX_DRIFT:
                    raise CommandError(
                        f"Plain steps in {self._args.results} took {drift:.2g} times as long as "
                        f"{self._args.profile} says: give the profile of that target."
                    )
                return drift
        return 1.0


def _read(path: Path) -> Profile:
    try:
        return read_profile(path.read_bytes())
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise CommandError(f"{path} is not a usable cost profile: {error}.") from None

"""Check the install, a pair of models and running servers, and say what to change."""

import argparse
import dataclasses
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import msgspec

from sglang_spec import __version__
from sglang_spec.cli import models
from sglang_spec.cli.arguments import checked
from sglang_spec.cli.client import Client, DrafterLink, Limit, Status, parse_url
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.terminal import progress, say
from sglang_spec.config.parse import is_same_model
from sglang_spec.transport.advice import advice

SELFCHECK = (sys.executable, "-m", "sglang_spec.srt.loading.selfcheck")
_REINSTALL = "Run `pip install sglang-spec` again: it brings the SGLang that it supports."
_STYLES = {"ok": "green", "note": "cyan", "warn": "yellow", "FAIL": "bold red"}
_LARGEST_DRAFTER = 0.25  # of the target's weights
_LOWEST_ACCEPTANCE = 0.15
_ENOUGH = 200  # events, before a share of them means anything

Level = Literal["ok", "note", "warn", "FAIL"]


@dataclasses.dataclass(frozen=True)
class Finding:
    level: Level
    text: str
    fix: str = ""


class _Selfcheck(msgspec.Struct):
    sglang: str
    supported: bool
    failed_patches: list[str]
    platform: str
    kernels: str | None = None
    threads: int | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="A large model: a name or a folder.")
    add("--draft-model", help="A small model, to check that it can draft for --model.")
    text = "The HTTP address of a running target or drafter; may be repeated."
    add("--url", type=checked(parse_url), action="append", default=[], help=text)
    add("--skip-install", action="store_true", help="Do not check this machine's install.")


def run(args: argparse.Namespace) -> int:
    if bool(args.model) != bool(args.draft_model):
        raise CommandError("Give both --model and --draft-model.")
    sections = {} if args.skip_install else {"Install": check_install()}
    if args.model:
        sections["Models"] = check_models(args.model, args.draft_model)
    sections |= {url: check_server(Client(url, timeout_s=120)) for url in args.url}
    if not sections:
        raise CommandError("Nothing is left to check: give --url, or --model and --draft-model.")
    failures = sum(_show(title, findings) for title, findings in sections.items())
    say(f"\n{failures} failed." if failures else "\nNothing failed.", "bold")
    return 1 if failures else 0


def _show(title: str, findings: Iterable[Finding]) -> int:
    say(title, "bold")
    failures = 0
    try:
        for finding in findings:
            _print(finding)
            failures += finding.level == "FAIL"
    except CommandError as error:
        _print(Finding("FAIL", str(error)))
        failures += 1
    return failures


def _print(finding: Finding) -> None:
    say(f"  {finding.level:<5}", _STYLES[finding.level], end="")
    say("\n".join(filter(None, [finding.text, finding.fix])).replace("\n", "\n       "))


def _check_variables() -> Iterator[Finding]:
    """SGLang's rules for skipping a plugin. The selfcheck applies our hooks whatever they say."""
    listed = os.environ.get("SGLANG_PLUGINS", "")
    if listed and "sglang_spec" not in map(str.strip, listed.split(",")):
        fix = "Unset it, or add sglang_spec to it."
        yield Finding("FAIL", f"SGLANG_PLUGINS={listed} keeps SGLang from loading us.", fix)
    if (platform := os.environ.get("SGLANG_PLATFORM")) and platform != "sglang_spec_cpu":
        fix = "Unset it: SGLang skips every package that offers another platform, as this one does."
        yield Finding("FAIL", f"SGLANG_PLATFORM={platform} keeps SGLang from loading us.", fix)


def check_install() -> Iterator[Finding]:
    yield from _check_variables()
    # In a child, because importing SGLang applies our hooks, and may crash.
    with progress("Loading SGLang"):
        child = subprocess.run(SELFCHECK, capture_output=True, text=True, errors="replace")
    try:
        report = msgspec.json.decode(child.stdout.strip().rpartition("\n")[2], type=_Selfcheck)
    except msgspec.DecodeError:
        tail = "\n".join(child.stderr.strip().splitlines()[-8:])
        yield Finding(
            "FAIL", f"SGLang does not load (status {child.returncode}):\n{tail}", _REINSTALL
        )
        return
    versions = f"SGLang {report.sglang} with sglang-spec {__version__}"
    if report.supported:
        yield Finding("ok", f"{versions}.")
    else:
        yield Finding("FAIL", f"{versions} is not supported.", _REINSTALL)
    if report.failed_patches:
        text = f"Hooks did not take hold: {', '.join(report.failed_patches)}."
        yield Finding("FAIL", text, _REINSTALL)
    else:
        yield Finding("ok", "Every hook took hold.")
    if report.platform == "unknown":
        fix = "With no GPU it needs ours: if SGLANG_PLUGINS is set, add sglang_spec_cpu to it."
        # SGLang runs on a few accelerators that it has no platform for.
        level: Level = "FAIL" if os.environ.get("SGLANG_PLUGINS") else "warn"
        yield Finding(level, "SGLang found no platform to run on.", fix)
        return
    parts = {"Platform": report.platform, "kernels": report.kernels, "threads": report.threads}
    yield Finding("ok", ", ".join(f"{k} {v}" for k, v in parts.items() if v is not None) + ".")


def _check_tokenizers(model: str, draft_model: str) -> Finding:
    from sglang_spec.protocol.vocabulary import compatible, fingerprint_of
    from sglang_spec.translation.describe import describe_tokenizer
    from sglang_spec.translation.vocabulary import spellings_in

    both = [models.Tokenizer(name).loaded for name in (model, draft_model)]
    same = Finding("ok", f"{draft_model} has the tokenizer of {model}.")
    if compatible(*map(fingerprint_of, both)):
        return same
    large, small = map(describe_tokenizer, both)
    other = f"{draft_model} has another tokenizer than {model}"
    if not (large and small):
        text = f"{other}, and we cannot spell the tokens of {draft_model if large else model}."
        return Finding("FAIL", text, "Choose a small model of the same family.")
    if compatible(spellings_in(large), spellings_in(small)):
        return same
    if large.to_assistant and not small.to_assistant:
        fix = "A model that was tuned to chat will be right far more often."
        return Finding("warn", f"{other} and no chat template. Its drafts will be translated.", fix)
    return Finding("ok", f"{other}, so its drafts will be translated.")


def check_models(model: str, draft_model: str) -> Iterator[Finding]:
    yield _check_tokenizers(model, draft_model)
    target_bytes, draft_bytes = models.weight_bytes(model), models.weight_bytes(draft_model)
    if not target_bytes or not draft_bytes:
        fix = "Check that the drafter is at most a quarter of the target's size."
        yield Finding("warn", "Found no safetensors weights to compare the sizes by.", fix)
        return
    text = f"The drafter's weights are {draft_bytes / target_bytes:.0%} of the target's."
    if draft_bytes > _LARGEST_DRAFTER * target_bytes:
        fix = "It must take several steps for each of the target's: choose a smaller drafter."
        yield Finding("warn", text, fix)
    else:
        yield Finding("ok", text)


def check_server(client: Client) -> Iterator[Finding]:
    status = client.status()
    if status is None:
        fix = "Launch it with --speculative-algorithm SPECTRE and --spectre-role target or draft."
        yield Finding("FAIL", "This server is neither a target nor a drafter.", fix)
        return
    role = "target" if status.role == "target" else "drafter"
    yield Finding("ok", f"A {role} with sglang-spec {status.version}, on {status.hardware}.")
    if (state := status.settings.get("state", "on")) != "on":
        fix = 'To use drafts, POST {"state": "on"} to its /spectre.'
        yield Finding("warn", f"Its state is {state}.", fix)
    yield from _check_limit(status.limit)
    if role == "target":
        if status.dspark:
            yield Finding("ok", f"It drafts with the DSpark head {status.dspark}.")
        if status.parse:
            yield from _check_parse(status.parse, status.drafters)
        if status.wants_drafters:
            yield from _check_links(status.drafters)
        yield from _check_gain(status)
    else:
        yield from _check_targets(status)


def _check_parse(parse: dict[str, Any], links: list[DrafterLink]) -> Iterator[Finding]:
    yield Finding("ok", f"PARSE is on, by {parse.get('score')}. It changes answers.")
    up = [link for link in links if link.up]
    wanted, served = parse.get("draft_model"), [x.model or "" for x in up if not x.translated]
    if up and not served:
        text = "PARSE takes no answers from a drafter with another tokenizer, so answers are exact."
        yield Finding("warn", text, "Add a drafter of the target's family.")
    if wanted and served and not any(is_same_model(model, str(wanted)) for model in served):
        text = f"PARSE was calibrated with {wanted}, which no drafter runs, so answers are exact."
        yield Finding("warn", text, "Serve that model, or run `sglang-spec calibrate parse` again.")


def _check_links(links: list[DrafterLink]) -> Iterator[Finding]:
    if not links:
        fix = "Check that the names in its --spectre-drafters resolve."
        yield Finding("FAIL", "It knows of no drafter.", fix)
    for link in links:
        level, text, fix = _judge_link(link, others_up=any(x.up for x in links))
        # The server's own advice is the more exact.
        yield Finding(level, f"Drafter {link.address} {text}", "" if link.limit else fix)
        yield from _check_limit(link.limit)


def _judge_link(link: DrafterLink, *, others_up: bool) -> tuple[Level, str, str]:
    if link.state == "paused":
        return "warn", "is paused.", 'POST {"state": "on"} to its /spectre.'
    if link.state == "refusing" and not link.incompatible:
        fix = "Its own /spectre says why. If its own users keep it busy, add a drafter."
        return "warn", "answers, but takes no requests.", fix
    if link.up:
        how = " It has another tokenizer, and translates its drafts." * link.translated
        version = f" It runs sglang-spec {link.version}." if link.version else ""
        return "ok", f"is up, with {link.model}.{how}{version}", ""
    reason = link.reason or "no answer"
    return "warn" if others_up else "FAIL", f"is down: {reason}", advice(reason)


def _check_limit(limit: Limit | None) -> Iterator[Finding]:
    if limit:
        yield Finding("note", f"What limits drafting: {limit.cause}", limit.advice)


def _check_targets(status: Status) -> Iterator[Finding]:
    counts = {reason: count for reason, count in status.turned_away.items() if count}
    if status.targets:
        yield Finding("ok", f"Targets: {len(status.targets)}. Draft KV: {status.kv_tokens} tokens.")
    else:
        fix = "Give a target --spectre-drafters with the address in this server's --spectre-listen."
        yield Finding("warn", "No target is connected.", "" if counts else fix)
    for reason, count in counts.items():
        text = f"Attempts turned away since its launch: {count:.0f} ({reason})."
        fix = advice(reason)
        # The counts never fall, so with a target connected they may be of a fault long mended.
        yield Finding("note" if status.targets else "warn", text, fix)


def _check_gain(status: Status) -> Iterator[Finding]:
    counters = status.counters
    accepted = counters.get("draft_tokens.accepted", 0)
    verified = accepted + counters.get("draft_tokens.rejected", 0)
    if verified >= _ENOUGH:
        text = f"{accepted / verified:.0%} of the draft tokens verified so far were accepted."
        if accepted < _LOWEST_ACCEPTANCE * verified:
            yield Finding("warn", text, "Choose a drafter that was tuned as the target was.")
        else:
            yield Finding("ok", text)
    if plain_s := counters.get("shadow_seconds.plain", 0):
        yield _shadow_result(counters, plain_s)


def _shadow_result(counters: Mapping[str, float], plain_s: float) -> Finding:
    prefix, speculative_s = "shadow_tokens.", counters["shadow_seconds.speculative"]
    tokens = {k.removeprefix(prefix): n for k, n in counters.items() if k.startswith(prefix) and n}
    total = sum(tokens.values())
    shares = [f"{name} {n / total:.0%}" for name, n in tokens.items() if name != "none"]
    text = (
        f"In shadow it has decoded {total:.0f} tokens in {plain_s:.1f} s. Drafts would have saved "
        f"{plain_s - speculative_s:.1f} s of that ({plain_s / speculative_s:.2f}x, estimated)."
    )
    return Finding("note", text, f"Tokens that drafts foresaw: {', '.join(shares) or 'none'}.")

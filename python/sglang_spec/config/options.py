"""The options of a speculative launch."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import asdict

from sglang_spec.config.access import Access
from sglang_spec.config.adapters import NEEDS_ADMIN, parse_adapters
from sglang_spec.config.address import DEFAULT_ADDRESS, Address, parse_addresses
from sglang_spec.config.consent import Policy
from sglang_spec.config.declare import ConfigError, Flag, Role, add_flag, flags_of, number, option
from sglang_spec.config.parse import (
    MAX_GAP,
    MIN_GAP,
    THRESHOLDS,
    Judging,
    Score,
    Yield,
    is_same_model,
    parse_verdicts,
    read_calibration,
)

ALGORITHM = "SPECTRE"
DEFAULT_NUM_STEPS = 7
MAX_NUM_STEPS = 16
MAX_DRAFT_TOKENS = 32
_JUDGING = Judging()


def _word_or_share(*words: str) -> Callable[[str], str | float]:
    def parse(text: str) -> str | float:
        try:
            return text if text in words else number(float, 0.01, 1)(text)
        except ValueError:
            expected = ", ".join(words)
            raise ValueError(
                f"expected {expected} or a share from 0.01 to 1, got {text!r}"
            ) from None

    return parse


def parse_layers(text: str) -> tuple[int, ...]:
    return tuple(sorted({int(number(int, 0, 1000)(part)) for part in text.split(",")}))


@dataclasses.dataclass(frozen=True)
class _OfBothRoles:
    role: Role | None = option(None, "Whether this server verifies or drafts.")
    zmq_addr: str | None = option(
        None, "The host of one ZMQ address, as the SPECTRE paper spells it.", "HOST"
    )
    zmq_port: int | None = option(None, "The port of that address.", "PORT", within=(1, 65535))
    state: Literal["on", "paused", "shadow"] = option(
        "on",
        "`paused` does no draft work. With `shadow` a target scores drafts but does not use them.",
    )
    invariant_sampling: bool = option(
        False, "On a GPU server with no role, give seeded requests the text that a target gives."
    )


@dataclasses.dataclass(frozen=True)
class _OfTarget:
    drafters: tuple[Address, ...] = option(
        (DEFAULT_ADDRESS,),
        "The drafters. A DNS name stands for all its addresses. With a DSpark head or "
        "`--spectre-remote never`, the default is none.",
        "URL[,URL]",
        parse=parse_addresses,
    )
    remote: Policy = option(
        "always",
        "Which requests may go to drafters: all that do not opt out, only those that say "
        '`"spectre": true`, or none. The others speculate locally. `never` alone makes a target. '
        "Unless this flag is given, requests that come through SGLang's router stay local too.",
    )
    mode: Literal["auto", "ordinary", "parallel"] = option(
        "auto",
        "`ordinary` takes turns with the drafter. `parallel` has it draft during the verify, and "
        "never waits. `auto` has it draft during the verify, and waits when that pays.",
    )
    guesses: int = option(
        24, "Most outcomes of a verify to draft ahead for, per request.", within=(1, 32)
    )
    lookup: Literal["on", "off"] = option("on", "Also draft from the request's own text.")
    memory: Literal["off", "salted", "shared"] = option(
        "salted",
        "Also draft from earlier answers: `salted` only from those with the request's own "
        "`cache_salt`, and `shared` also among the requests that have none.",
    )
    memory_tokens: int = option(
        2**22,
        "Most tokens of earlier answers that are kept. The oldest go first.",
        within=(2**10, 2**28),
    )
    tree: Literal["on", "off"] = option(
        "on", "Verify several candidates for a position where that pays."
    )
    verify_budget: str | float = option(
        "auto",
        "`auto` verifies the draft tokens that pay, `full` a whole chain of them, and a share "
        "that part of the batch's chains.",
        "auto|full|SHARE",
        parse=_word_or_share("auto", "full"),
    )
    prompt_keep: str | float = option(
        "auto",
        "Share of a long prompt that the drafter reads; `1` is all.",
        "auto|SHARE",
        parse=_word_or_share("auto"),
    )
    cost_profile: str | None = option(
        None,
        "Where to keep this server's measured step costs, if not in the user's cache folder.",
        "FILE",
    )
    dspark_path: str | None = option(
        None, "Also draft with this DSpark head: a folder, or a name on the Hub.", "DIR"
    )
    record_path: str | None = option(
        None,
        "Write the tokens and hidden states of each request whose `rid` is a number to this "
        "folder. `sglang-spec train dspark` sets it.",
        "DIR",
    )
    record_layers: tuple[int, ...] = option(
        (), "The layers to record, from 0.", "N[,N]", parse=parse_layers
    )
    parse: Literal["off", "request", "all"] = option(
        "off",
        "PARSE, which changes answers: for requests that ask, or also for others while it pays.",
    )
    parse_calibration: str | None = option(
        None, "From `sglang-spec calibrate parse`. It sets the next six options.", "FILE"
    )
    parse_score: Score = option(
        _JUDGING.score,
        "Judge a prefix by the target's likelihood of its worst segment, or by asking the target.",
    )
    parse_threshold: float | None = option(
        None,
        "The least score that passes. Without it: "
        + ", ".join(f"{value} for `{score}`" for score, value in THRESHOLDS.items())
        + ".",
        within=(0, 1),
    )
    parse_question: str = option(_JUDGING.question, "What the target is asked.", "TEXT")
    parse_verdicts: tuple[str, str] = option(
        _JUDGING.verdicts, "The replies for right and for wrong.", "YES,NO", parse=parse_verdicts
    )
    parse_gap: int = option(
        _JUDGING.gap, "Most tokens between two boundaries.", within=(MIN_GAP, MAX_GAP)
    )
    parse_resume: bool = option(
        _JUDGING.resume,
        "With `likelihood`: the drafter goes on once the target has rewritten a failed segment.",
    )
    parse_rows: int = option(
        512,
        "Most tokens in one judging pass, suffixes included. Other requests decode between passes.",
        within=(16, 4096),
    )
    parse_max_draft: int = option(
        4096, "A request whose draft grows longer takes the exact path.", within=(1, 2**18)
    )


@dataclasses.dataclass(frozen=True)
class _OfDrafter:
    listen: tuple[Address, ...] = option(
        (DEFAULT_ADDRESS,),
        "Where targets connect: `zmq://host:port` or `grpc://host:port`.",
        "URL[,URL]",
        parse=parse_addresses,
    )
    max_batch_size: int = option(
        256, "Most requests drafted for at once, over all targets.", within=(1, 4096)
    )
    draft_priority: bool = option(True, "Run draft steps before the server's own batches.")
    max_draft_priority_steps: int = option(
        10, "Most draft steps between two of the server's own batches.", within=(1, 1000)
    )
    tenant_slowdown: float = option(
        0.1, "How much drafting may slow the server's own users.", within=(0, 100)
    )
    draft_kv_share: float = option(
        0.25,
        "Most of the KV pool that drafts may hold, and so displace from the prefix cache.",
        within=(0.01, 1),
    )
    draft_weights: Literal["int8", "stored"] = option(
        "int8",
        "On a CPU, `int8` drafts from an extra 8-bit copy. The server's own users never see it.",
    )
    draft_adapter: str = option(
        "",
        "Which of the server's LoRA adapters drafts: for all targets, or for the one whose "
        "credential has that name. It needs `--admin-api-key`, and users cannot select it.",
        "[TARGET=]NAME[,...]",
        parse=parse_adapters,
    )


@dataclasses.dataclass(frozen=True)
class Options(_OfBothRoles, _OfTarget, _OfDrafter):
    """The flags, and what a launch derives from them and from SGLang's."""

    access: Access = dataclasses.field(default_factory=Access)
    has_admin: bool = False  # a key, or being in its owner's program, keeps others from settings
    trusts_routers: bool = False  # --spectre-remote was given. See `srt/http/opt_outs.py`.
    parse_draft_model: str | None = None  # the one that PARSE's calibration was made with
    parse_yield: Yield | None = None  # how that calibration's examples fared
    # SGLang's own flags set these two: a model's longest draft, and a request's most rows.
    num_steps: int = DEFAULT_NUM_STEPS
    num_draft_tokens: int = DEFAULT_NUM_STEPS + 1
    may_narrow: bool = False  # the second was not given, so the model may call for fewer

    @property
    def longest_draft(self) -> int:
        """Of a sure match in known text. An operator who shortens drafts means all of them."""
        return self.num_steps if self.num_steps < DEFAULT_NUM_STEPS else self.num_draft_tokens - 1

    @property
    def judging(self) -> Judging:
        return Judging(*(getattr(self, f"parse_{name}") for name in Judging.__struct_fields__))

    @property
    def addresses(self) -> tuple[Address, ...]:
        """The drafter's end of every link of this server."""
        return self.listen if self.role == "draft" else self.drafters


FLAGS: tuple[Flag, ...] = (
    *flags_of(_OfBothRoles),
    *flags_of(_OfTarget, "target"),
    *flags_of(_OfDrafter, "draft"),
    *flags_of(Access),
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sglang-spec")
    for flag in FLAGS:
        add_flag(group, flag)


def read_options(args: argparse.Namespace) -> Options:
    """Checks the parsed flags against each other, and adds those that they imply."""
    if getattr(args, "spectre_remote", None) == "never":
        args.spectre_role = getattr(args, "spectre_role", None) or "target"
        args.speculative_algorithm = getattr(args, "speculative_algorithm", None) or ALGORITHM
    given = {f: value for f in FLAGS if (value := getattr(args, f.dest, None)) is not None}
    values = {flag.name: value for flag, value in given.items()}
    role = values.get("role")
    _check_role(role, getattr(args, "speculative_algorithm", None), list(given))
    if role is None:
        return Options(**values)
    _read_zmq_spelling(values, "listen" if role == "draft" else "drafters")
    has_head = "dspark_path" in values or "record_path" in values
    if values.get("remote") == "never" or (has_head and values.get("parse", "off") == "off"):
        values.setdefault("drafters", ())
    values["trusts_routers"] = "remote" in values
    values["has_admin"] = bool(getattr(args, "admin_api_key", None) or "spectre_is_engine" in args)
    access = Access(**{f.name: values.pop(f.name) for f in flags_of(Access) if f.name in values})
    options = Options(**values, **_calibrated(values, args), access=access)
    if bool(options.record_path) != bool(options.record_layers):
        raise ConfigError("--spectre-record-path and --spectre-record-layers go together.")
    if options.record_path and options.dspark_path:
        raise ConfigError("Give --spectre-record-path or --spectre-dspark-path, not both.")
    if role == "draft" and options.state == "shadow":
        raise ConfigError("Only a target can shadow: use --spectre-state on or paused.")
    if options.draft_adapter and not options.has_admin:
        raise ConfigError(f"--spectre-draft-adapter {NEEDS_ADMIN}")
    access.validate(role, options.addresses)
    return options


def _calibrated(values: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    """The options that PARSE's calibration file sets."""
    given = [
        flag.spelling for flag in FLAGS if flag.name.startswith("parse_") and flag.name in values
    ]
    if given and values.get("parse", "off") == "off":
        raise ConfigError(f"{given[0]} needs --spectre-parse request or all.")
    if (file := values.get("parse_calibration")) is None:
        return {}
    calibration, model = read_calibration(file), str(getattr(args, "model_path", ""))
    if not is_same_model(calibration.model, model):
        raise ConfigError(f"{file} is for {calibration.model}, not {model}: calibrate again.")
    if calibration.judging is None:
        raise ConfigError(f"{file} found no threshold both safe and faster: leave PARSE off.")
    settings = {f"parse_{name}": value for name, value in asdict(calibration.judging).items()}
    if clash := next((f for f in FLAGS if f.name in settings and f.name in values), None):
        raise ConfigError(f"Remove {clash.spelling}, which {file} sets.")
    settings["parse_draft_model"] = calibration.draft_model
    return settings | {"parse_yield": calibration.mean_yield}


def _check_role(role: Role | None, algorithm: str | None, given: list[Flag]) -> None:
    speculative = (algorithm or "").upper() == ALGORITHM
    if speculative and role is None:
        raise ConfigError(
            f"--speculative-algorithm {ALGORITHM} needs --spectre-role target or draft."
        )
    for flag in given:
        if not speculative and flag.name != "invariant_sampling":
            raise ConfigError(f"{flag.spelling} needs --speculative-algorithm {ALGORITHM}.")
        if flag.role not in (None, role):
            raise ConfigError(f"{flag.spelling} is for --spectre-role {flag.role}, not {role}.")


def _read_zmq_spelling(values: dict[str, Any], field: str) -> None:
    if "zmq_addr" not in values and "zmq_port" not in values:
        return
    if field in values:
        raise ConfigError(f"Give --spectre-{field} or --spectre-zmq-addr and -port, not both.")
    host = values.get("zmq_addr", DEFAULT_ADDRESS.host).strip("[]")
    address = Address("zmq", host, values.get("zmq_port", DEFAULT_ADDRESS.port))
    try:
        values[field] = parse_addresses(str(address))
    except ValueError:
        raise ConfigError(f"--spectre-zmq-addr takes a bare host, got {host!r}.") from None

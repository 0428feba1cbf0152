"""The servers that `demo` and `bench` launch, and the options that shape them."""

import argparse
import contextlib
import dataclasses
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from sglang_spec.cli import cores, models
from sglang_spec.cli.arguments import checked
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.servers import HOST, Server, ServerError, free_port
from sglang_spec.cli.terminal import progress, say
from sglang_spec.config.options import ALGORITHM

_FLAGS = {
    "model": "every server of the large model",
    "target": "the target only",
    "drafter": "the drafter",
    "baseline": "the plain servers only",
}
_READY_S = 3600


@dataclasses.dataclass(frozen=True)
class Launch:
    """Makes servers, and starts none."""

    model: str
    draft_model: str
    cores: cores.Cores
    logs: Path
    model_flags: Sequence[str] = ()
    target_flags: Sequence[str] = ()
    drafter_flags: Sequence[str] = ()
    baseline_flags: Sequence[str] = ()
    link: str = dataclasses.field(default_factory=lambda: f"zmq://{HOST}:{free_port()}")

    def drafter(self) -> Server:
        flags = [*_role("draft"), "--spectre-listen", self.link, *self.drafter_flags]
        log = self.logs / "drafter.log"
        return Server(self.draft_model, flags, cores=self.cores.drafter, log=log)

    def target(self, link: str | None = None) -> Server:
        """`link` is where it finds the drafter, if something stands between them."""
        flags = [*_role("target"), "--spectre-drafters", link or self.link]
        flags += [*self.model_flags, *self.target_flags]
        return Server(self.model, flags, cores=self.cores.target, log=self.logs / "target.log")

    def plain(self) -> Server:
        """The baseline on the same target hardware."""
        return self.stock("plain", self.baseline_flags)

    def plain_total(self, extra_flags: Sequence[str] = ()) -> Server:
        """The baseline on the same total hardware."""
        return self.stock("plain-total", [*self.baseline_flags, *extra_flags], self.cores.total)

    def stock(self, name: str, flags: Sequence[str], on: Sequence[int] | None = None) -> Server:
        """The large model with no flag of ours, on the target's cores unless others are given."""
        flags, log = [*self.model_flags, *flags], self.logs / f"{name}.log"
        return Server(self.model, flags, cores=on or self.cores.target, log=log)

    def download(self) -> None:
        models.download(self.draft_model)
        models.download(self.model)
        if self.cores.shared:
            say("The target and the drafter share cores, so the target has less.", stderr=True)


def _role(role: str) -> list[str]:
    return ["--speculative-algorithm", ALGORITHM, "--spectre-role", role]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("servers to launch").add_argument
    add("--model", help=f"The large model: a name or a folder (default {models.DEFAULT_MODEL}).")
    add("--draft-model", help=f"The small model (default {models.DEFAULT_DRAFT_MODEL}).")
    add("--transport", choices=["zmq", "grpc"], help="The link between them (default zmq).")
    for role, share in (("target", "three quarters"), ("drafter", "a quarter")):
        text = f"The {role}'s cores, such as 0-3,8 (default: {share})."
        add(f"--{role}-cores", type=checked(cores.parse_cpus), metavar="LIST", help=text)
    split = checked(shlex.split)
    for name, who in _FLAGS.items():
        text = f"More flags for {who}, as in --{name}-flags='--flag value'."
        add(f"--{name}-flags", type=split, action="extend", metavar="FLAGS", help=text)
    add("--log-dir", type=Path, metavar="DIR", help="Keep the servers' logs here.")


@contextlib.contextmanager
def from_arguments(args: argparse.Namespace) -> Iterator[Launch]:
    """Logs in a temporary folder are kept only if something failed."""
    logs = args.log_dir or Path(tempfile.mkdtemp(prefix="sglang-spec-"))
    keep = args.log_dir is not None
    try:
        logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CommandError(f"Cannot keep logs in {logs}: {error.strerror}.") from None
    try:
        yield Launch(
            args.model or models.DEFAULT_MODEL,
            args.draft_model or models.DEFAULT_DRAFT_MODEL,
            cores.choose(args.target_cores, args.drafter_cores),
            logs,
            link=f"{args.transport or 'zmq'}://{HOST}:{free_port()}",
            **{f"{name}_flags": getattr(args, f"{name}_flags") or () for name in _FLAGS},
        )
    except Exception:
        if any(logs.iterdir()):
            keep = True
            say(f"The servers' logs are in {logs}", stderr=True)
        raise
    finally:
        if not keep:
            shutil.rmtree(logs, ignore_errors=True)


def bring_up(servers: Sequence[Server]) -> None:
    """Starts those that are not running, and waits for them. The caller stops them.

    Servers that share cores start in turn, because a target times its steps as it starts.
    """
    waiting = [server for server in servers if not server.running]
    while waiting:
        group: list[Server] = []
        for server in waiting:
            if all(set(server.cores or ()).isdisjoint(other.cores or ()) for other in group):
                group.append(server)
        _start_together(group)
        waiting = [server for server in waiting if server not in group]


def _start_together(servers: Sequence[Server]) -> None:
    for server in servers:
        server.start()

    def detail() -> str:
        return "; ".join(
            f"{x.log.stem} {x.largest_process_bytes() / 1e9:.1f} GB in memory" for x in servers
        )

    with progress("Starting " + " and ".join(map(_describe, servers)), detail):
        for server in servers:
            server.wait_ready(_READY_S, beside=servers)


def _describe(server: Server) -> str:
    where = f" (cores {cores.spell(server.cores)})" if server.cores else ""
    return f"{server.log.stem}{where}"


@contextlib.contextmanager
def supervising(servers: Sequence[Server]) -> Iterator[None]:
    """Stops `servers` at the end. If one has died, its log explains more than a failed request."""
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.callback(server.stop)
        try:
            yield
        except ServerError:
            raise
        except CommandError:
            started = [server for server in servers if server.started]
            for _ in range(30 if started else 0):  # an exit shows a moment after connections drop
                time.sleep(0.1)
                for server in started:
                    server.check_alive()
            raise

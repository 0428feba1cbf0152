"""A server's control routes: what it is, how it does, and the switches that need no restart."""

import contextlib
import http.client
import json
import os
import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec

from sglang_spec.cli.errors import CommandError

API_KEY_VARIABLE = "SGLANG_SPEC_API_KEY"
ADMIN_KEY_VARIABLE = "SGLANG_SPEC_ADMIN_KEY"
_CONNECT_S = 15
_FLUSH_WAIT_S = 120


class Limit(msgspec.Struct):
    """What limits drafting now."""

    cause: str
    advice: str


class DrafterLink(msgspec.Struct):
    address: str
    up: bool
    model: str | None = None
    version: str | None = None
    reason: str | None = None
    state: str = ""  # up, paused, refusing or down
    limit: Limit | None = None
    translated: bool = False  # it has another tokenizer

    @property
    def incompatible(self) -> bool:
        return not self.up and (self.reason or "").startswith(("tokenizer", "version"))


class Status(msgspec.Struct):
    """The answer to GET /spectre."""

    role: str
    version: str = ""
    hardware: str = ""
    settings: dict[str, Any] = {}
    counters: dict[str, int | float] = {}
    estimates: dict[str, float | None] = {}
    drafters: list[DrafterLink] = []
    targets: list[Any] = []
    kv_tokens: int = 0
    parse: dict[str, Any] | None = None
    dspark: str | None = None
    limit: Limit | None = None
    turned_away: dict[str, int | float] = {}  # by reason

    @property
    def wants_drafters(self) -> bool:
        return wants_drafters(self.estimates)

    def counted_since(self, before: "Status") -> dict[str, int | float]:
        return {name: n - before.counters.get(name, 0) for name, n in self.counters.items()}


def wants_drafters(estimates: Mapping[str, float | None]) -> bool:
    """False for a target that has only a DSpark head."""
    return estimates.get("drafter_addresses") != 0


def parse_url(text: str) -> str:
    url = text.strip().rstrip("/")
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.username or parts.password:
        raise ValueError(f"put the key in {API_KEY_VARIABLE}, not in the URL")
    with contextlib.suppress(ValueError):
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            # OpenAI clients are given the /v1 address, so that is the one people have at hand.
            return f"{parts.scheme}://{parts.netloc}{parts.path.removesuffix('/v1')}"
    raise ValueError(f"expected the server's HTTP address, http://host:port, got {text!r}")


class Client:
    """Keys are the environment's. The timeout is long: a scheduler answers between steps."""

    def __init__(self, url: str, *, timeout_s: float = 900) -> None:
        self.url = parse_url(url)
        suffix = re.sub(r"[^A-Z0-9]", "_", urlsplit(self.url).netloc.upper())
        shared = [API_KEY_VARIABLE, ADMIN_KEY_VARIABLE]
        self._own_variables = [f"{name}_{suffix}" for name in shared]
        # A server with a key of its own may be another team's, and is never sent the shared ones.
        has_own = any(name in os.environ for name in self._own_variables)
        names = self._own_variables if has_own else shared
        self._keys = {name: os.environ.get(name, "").strip() for name in names}
        for name, key in self._keys.items():
            # HTTP's libraries would refuse it too, but quote it as they do.
            if not (key.isascii() and key.isprintable()):
                raise CommandError(f"{name} must be one line of ASCII.")
        self._timeout_s = timeout_s

    def headers(self, *, admin: bool = False) -> dict[str, str]:
        api_key, admin_key = self._keys.values()
        key = (admin_key or api_key) if admin else (api_key or admin_key)
        authorization = {"Authorization": f"Bearer {key}"} if key else {}
        return {"Content-Type": "application/json", **authorization}

    def status(self) -> Status | None:
        """None for a server with no role."""
        code, body = self._send("GET", "/spectre")
        if code in (401, 403):
            code, body = self._send("GET", "/spectre", admin=True)
        if code == 404:
            return None
        self.check("/spectre", code, body)
        try:
            return msgspec.json.decode(body, type=Status)
        except msgspec.DecodeError as error:
            raise CommandError(f"{self.url}/spectre is not sglang-spec's: {error}.") from None

    def require(self, role: str) -> Status:
        status = self.status()
        if status is None or status.role != role:
            raise CommandError(
                f"{self.url} was not launched with --speculative-algorithm SPECTRE "
                f"--spectre-role {role}."
            )
        return status

    def model_info(self) -> dict[str, Any]:
        code, body = self._send("GET", "/model_info")
        self.check("/model_info", code, body)
        try:
            return msgspec.json.decode(body, type=dict[str, Any])
        except msgspec.DecodeError:
            raise CommandError(f"{self.url} is not an SGLang server.") from None

    def configure(self, settings: Mapping[str, object]) -> None:
        self.check("/spectre", *self._send("POST", "/spectre", dict(settings), admin=True))

    def flush_cache(self) -> None:
        # With a timeout SGLang waits until it is idle, instead of refusing.
        path = f"/flush_cache?timeout={_FLUSH_WAIT_S}"
        self.check("/flush_cache", *self._send("POST", path, admin=True))

    def wait_for_drafter(self, timeout_s: float = 300) -> None:
        """Waits until this target has a drafter, if it was given any."""
        deadline = time.monotonic() + timeout_s
        while True:
            status = self.require("target")
            links = status.drafters
            if any(link.up for link in links) or not status.wants_drafters:
                return
            hopeless = links and all(link.incompatible for link in links)
            if hopeless or time.monotonic() > deadline:
                reasons = "; ".join(f"{x.address}: {x.reason or 'no answer'}" for x in links)
                raise CommandError(
                    f"The target has no drafter ({reasons or 'it knows of none'}). "
                    "`sglang-spec doctor` says what to change."
                )
            time.sleep(0.2)

    def check(self, path: str, code: int, body: bytes) -> None:
        if code in (401, 403):
            raise CommandError(f"{self.url}{path} {self._key_advice()}")
        if code != 200:
            raise CommandError(f"{self.url}{path} answered {code}: {_message(body)}")

    def _key_advice(self) -> str:
        given = " and ".join(name for name, key in self._keys.items() if key)
        api, admin = self._keys
        text = f"refused the key in {given}" if given else "wants a key"
        text += f": set {api} to the server's --api-key, and {admin} to its --admin-api-key."
        if api not in self._own_variables:
            text += f" For this server alone, set {' and '.join(self._own_variables)}."
        return text

    def _send(
        self, method: str, path: str, payload: object = None, *, admin: bool = False
    ) -> tuple[int, bytes]:
        parts = urlsplit(self.url)
        kind = http.client.HTTPConnection if parts.scheme == "http" else http.client.HTTPSConnection
        body = None if payload is None else json.dumps(payload)
        try:
            with contextlib.closing(kind(parts.netloc, timeout=_CONNECT_S)) as link:
                link.connect()
                link.sock.settimeout(self._timeout_s)
                link.request(method, parts.path + path, body, self.headers(admin=admin))
                response = link.getresponse()
                return response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            raise CommandError(
                f"No answer from {self.url} ({error}). Is a server's --port there?"
            ) from None


def _message(body: bytes) -> str:
    """SGLang's routes wrap their errors in several ways."""
    message: Any = body.decode(errors="replace")
    with contextlib.suppress(ValueError):
        message = json.loads(message)
    for key in ("error", "detail", "message"):
        if isinstance(message, dict):
            message = message.get(key, message)
    return str(message).strip()[:500]

"""Who may connect. Options name files, never secrets, because /server_info shows the command.

No error here quotes a file's contents, since any part of a badly written line may be a secret.
"""

import codecs
import dataclasses
import hashlib
import os
import re
import ssl
import tempfile
import unicodedata
from collections.abc import Sequence

from sglang_spec.config.address import Address
from sglang_spec.config.declare import ConfigError, Role, option

MIN_TOKEN_LENGTH = 16
MAX_FILE_BYTES = 2**20

_TOKEN = r"[A-Za-z0-9._~+/-]+=*"  # a bearer token of RFC 6750: hex, base64 and UUIDs all fit
_LINE = re.compile(
    rf"""(?:(?P<q>["']?)(?P<name>[\w.@/-]{{1,128}})(?P=q)(?:\s*[:=]\s*|\s+))??"""
    rf"""(?P<quote>["']?)(?P<token>{_TOKEN})(?P=quote)"""
)
_LOOKS_RANDOM = re.compile(r"[A-Za-z0-9]{24}")
_COMMENT = re.compile(r"(^|\s)#.*")
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


@dataclasses.dataclass(frozen=True)
class Token:
    name: str
    secret: bytes = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Secrets:
    """What the files held at one moment."""

    tokens: tuple[Token, ...] | None = None  # None if no token is required
    cert: bytes | None = dataclasses.field(default=None, repr=False)
    key: bytes | None = dataclasses.field(default=None, repr=False)
    ca: bytes | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True)
class Access:
    token_file: str | None = option(
        None,
        "A target's token, or the tokens that a drafter accepts: `NAME TOKEN` on each line.",
        "FILE",
    )
    tls_cert: str | None = option(None, "This server's certificate for gRPC, in PEM.", "FILE")
    tls_key: str | None = option(None, "That certificate's key.", "FILE")
    tls_ca: str | None = option(
        None,
        "The authority that signs the other side's certificates. On a drafter, makes TLS mutual.",
        "FILE",
    )
    insecure: bool = option(False, "Allow links beyond loopback that lack credentials or TLS.")

    def validate(self, role: Role, addresses: Sequence[Address]) -> None:
        """Raises ConfigError if these options cannot protect these addresses."""
        self._check_tls_flags(role, addresses)
        for address in addresses:
            if not address.is_loopback and not self.insecure:
                self._check_exposure(role, address)
        if self.read(role).tokens == ():
            raise ConfigError(
                f"--spectre-token-file {self.token_file} holds no token: "
                "write one with `openssl rand -hex 32`."
            )

    def read(self, role: Role) -> Secrets:
        """Raises ConfigError if a file is unusable."""
        return dataclasses.replace(self.read_tls(), tokens=self.read_tokens(role))

    def read_tokens(self, role: Role) -> tuple[Token, ...] | None:
        if self.token_file is None:
            return None
        tokens = _read_tokens(self.token_file)
        if role == "target" and len(tokens) > 1:
            raise ConfigError(
                f"--spectre-token-file {self.token_file} holds {len(tokens)} tokens: "
                "give a target a file with only its own."
            )
        return tokens

    def read_tls(self) -> Secrets:
        cert = key = ca = None
        if self.tls_cert is not None and self.tls_key is not None:
            cert = _read_pem("--spectre-tls-cert", self.tls_cert, "CERTIFICATE")
            key = _read_pem("--spectre-tls-key", self.tls_key, "PRIVATE KEY")
            _check_usable(f"--spectre-tls-cert {self.tls_cert}", cert, authority=False)
            if not _is_key_pair(cert, key):
                raise ConfigError(
                    f"--spectre-tls-key {self.tls_key} is not the key of {self.tls_cert}, or has "
                    "a passphrase: give that certificate's key, unencrypted."
                )
        if self.tls_ca is not None:
            ca = _read_pem("--spectre-tls-ca", self.tls_ca, "CERTIFICATE")
            _check_usable(f"--spectre-tls-ca {self.tls_ca}", ca, authority=True)
        return Secrets(cert=cert, key=key, ca=ca)

    def _check_tls_flags(self, role: Role, addresses: Sequence[Address]) -> None:
        cert, key, ca = (path is not None for path in (self.tls_cert, self.tls_key, self.tls_ca))
        if (cert or ca) and addresses and all(address.scheme != "grpc" for address in addresses):
            raise ConfigError(
                "The --spectre-tls flags protect only grpc:// addresses: use one, or protect "
                "zmq:// with --spectre-token-file alone."
            )
        if cert != key:
            raise ConfigError("Give --spectre-tls-cert and --spectre-tls-key together.")
        if role == "draft" and ca and not cert:
            raise ConfigError(
                "On a drafter, --spectre-tls-ca needs --spectre-tls-cert and --spectre-tls-key."
            )
        if role == "target" and cert and not ca:
            raise ConfigError(
                "On a target, --spectre-tls-cert needs --spectre-tls-ca, to check the drafters."
            )

    def _check_exposure(self, role: Role, address: Address) -> None:
        token = self.token_file is not None
        if role == "target":
            if address.scheme == "grpc" and token and self.tls_ca is None:
                raise ConfigError(
                    f"The token would travel to {address} unencrypted: give --spectre-tls-ca, "
                    "or --spectre-insecure."
                )
            return
        missing = []
        if address.scheme == "zmq":
            missing += [] if token else ["--spectre-token-file"]
        else:
            missing += [] if self.tls_cert else ["--spectre-tls-cert and --spectre-tls-key"]
            missing += [] if token or self.tls_ca else ["--spectre-token-file or --spectre-tls-ca"]
        if missing:
            raise ConfigError(
                f"{address} is open to the network: give {', with '.join(missing)}; "
                "or --spectre-insecure if the network is trusted."
            )


def _read_lines(flag: str, path: str) -> list[str]:
    """The file's lines, whichever editor or shell saved it."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        # The path is left out in case the secret itself was given in its place.
        raise ConfigError(f"Cannot read the file that {flag} names: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{flag} {path} is over {MAX_FILE_BYTES} bytes: is it the right file?")
    text = data.decode(_encoding_of(data), errors="replace")
    # Byte order marks and zero-width spaces come along with joined files and pasted text.
    text = "".join(c for c in text if unicodedata.category(c) != "Cf").rstrip("\x1a")
    return [line.strip() for line in unicodedata.normalize("NFC", text).splitlines()]


def _encoding_of(data: bytes) -> str:
    for marks, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(marks):
            return encoding
    if b"\0" in data[:2]:
        return "utf-16-le" if data[0] else "utf-16-be"
    try:
        data.decode()
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def _read_tokens(path: str) -> tuple[Token, ...]:
    tokens: dict[bytes, Token] = {}
    for number, line in enumerate(_read_lines("--spectre-token-file", path), 1):
        if not (line := _COMMENT.sub("", line).strip()):
            continue
        where = f"Line {number} of --spectre-token-file {path}"
        if not (match := _LINE.fullmatch(line)):
            raise ConfigError(
                f"{where} is not `NAME TOKEN` or `TOKEN`: a name is one word, and a token has "
                "only letters, digits and ._~+/- with any = at its end."
            )
        if _LOOKS_RANDOM.search(match["name"] or ""):  # names are logged
            raise ConfigError(f"{where} starts with what looks like a token: put the name first.")
        secret = match["token"].encode()
        if len(secret) < MIN_TOKEN_LENGTH:
            raise ConfigError(
                f"{where} has a token of under {MIN_TOKEN_LENGTH} characters: "
                "make one with `openssl rand -hex 32`."
            )
        # A line number would not do as a name: it changes when an earlier token is revoked.
        name = match["name"] or "token-" + hashlib.sha256(b"name:" + secret).hexdigest()[:8]
        if tokens.setdefault(secret, Token(name, secret)).name != name:
            raise ConfigError(f"{where} repeats a token under another name: give each its own.")
    return tuple(tokens.values())


def _read_pem(flag: str, path: str, kind: str) -> bytes:
    """Only the blocks of this kind, so that one file may hold both a certificate and its key."""
    text = "\n".join(filter(None, _read_lines(flag, path)))
    block = rf"-----BEGIN [A-Z ]*{kind}-----\n[ -~\n]+?\n-----END [A-Z ]*{kind}-----"
    pem = "".join(f"{found}\n" for found in re.findall(block, text))
    if not pem or (kind == "CERTIFICATE" and not _are_certificates(pem)):
        raise ConfigError(f"{flag} {path} holds no readable {kind.lower()}: give one in PEM.")
    return pem.encode()


def _check_usable(where: str, pem: bytes, *, authority: bool) -> None:
    from sglang_spec.config import certificates  # only a launch with TLS loads its library

    if flaw := certificates.flaw(pem, authority=authority):
        raise ConfigError(
            f"{where} has {flaw}, which gRPC cannot use: issue it with an RSA key, or on the "
            "named curve P-256 or P-384, and sign it with SHA-256."
        )


def _are_certificates(pem: str) -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except ssl.SSLError:
        return False
    return True


def _is_key_pair(cert: bytes, key: bytes) -> bool:
    # `ssl` reads keys only from files. This one has no name, and stays in memory where it can.
    folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(cert + key)
        file.flush()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(f"/dev/fd/{file.fileno()}", password="")
        except ssl.SSLError:
            return False
    return True

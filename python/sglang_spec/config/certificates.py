"""Certificates that OpenSSL reads and gRPC's BoringSSL cannot use. gRPC itself does not say why."""

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.x509.oid import PublicKeyAlgorithmOID

_HANDSHAKE_KEYS = ("RSA", "secp256r1", "secp384r1")
_AUTHORITY_KEYS = (*_HANDSHAKE_KEYS, "secp224r1", "secp521r1", "Ed25519")
_NAMES = {
    PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5: "RSA",
    PublicKeyAlgorithmOID.RSASSA_PSS: "RSA-PSS",
    PublicKeyAlgorithmOID.ED25519: "Ed25519",
    PublicKeyAlgorithmOID.ED448: "Ed448",
}
# The OID `prime-field`, in DER. The library reads a curve that is spelt out as if it were named.
_EXPLICIT_CURVE = bytes.fromhex("06072a8648ce3d0101")


def flaw(pem: bytes, *, authority: bool) -> str | None:
    """What gRPC cannot use in a party's own certificate, or in every one of its authorities."""
    try:
        certificates = x509.load_pem_x509_certificates(pem)
        if not authority:
            return _key_flaw(certificates[0], _HANDSHAKE_KEYS) or _signature_flaw(certificates[0])
        flaws = [_key_flaw(certificate, _AUTHORITY_KEYS) for certificate in certificates]
        return flaws[0] if all(flaws) else None
    except (ValueError, x509.InvalidVersion):
        return None  # this parser is stricter than gRPC's


def _key_flaw(certificate: x509.Certificate, usable: tuple[str, ...]) -> str | None:
    if _EXPLICIT_CURVE in certificate.tbs_certificate_bytes:
        return "a key with explicit curve parameters"
    try:
        key = certificate.public_key()
    except UnsupportedAlgorithm:
        return "a key of an unusual type"
    oid = certificate.public_key_algorithm_oid
    name = key.curve.name if isinstance(key, EllipticCurvePublicKey) else _NAMES.get(oid, "unknown")
    return None if name in usable else f"a key of type {name}"


def _signature_flaw(certificate: x509.Certificate) -> str | None:
    if certificate.issuer == certificate.subject:
        return None  # it is trusted as it stands
    if certificate.signature_algorithm_oid == x509.SignatureAlgorithmOID.ED448:
        return "an Ed448 signature"
    try:
        digest = certificate.signature_hash_algorithm
    except UnsupportedAlgorithm:
        return "a signature of an unusual type"
    return "a SHA-3 signature" if digest and digest.name.startswith("sha3-") else None

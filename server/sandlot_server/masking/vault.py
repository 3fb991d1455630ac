"""Encrypts what must not be stored in the clear."""

import hmac
import os
from typing import TYPE_CHECKING

import msgspec
from google.protobuf.message import Message

from sandlot_server.errors import FailedPrecondition

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12


class Vault:
    def __init__(self, key: str) -> None:
        self._key = key.encode()

    def seal(self, data: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher().encrypt(nonce, data, None)

    def unseal(self, sealed: bytes) -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher().decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
        except InvalidTag:
            raise FailedPrecondition(
                "WRONG_SECRETS_KEY",
                "The session's secrets were stored under another key. Start the server with that "
                "SANDLOT_SECRETS_KEY, or update the session with its secrets again.",
            ) from None

    def seal_secrets(self, secrets: dict[str, str]) -> bytes:
        return self.seal(msgspec.json.encode(secrets)) if secrets else b""

    def unseal_secrets(self, sealed: bytes) -> dict[str, str]:
        return msgspec.json.decode(self.unseal(sealed), type=dict[str, str]) if sealed else {}

    def fingerprint(self, request: Message) -> bytes:
        """Tells a retry from a different request. Keyed, because requests can hold secrets."""
        return hmac.digest(
            self.key_for("fingerprint"), request.SerializeToString(deterministic=True), "sha256"
        )

    def _cipher(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(self.key_for("seal"))

    def key_for(self, purpose: str) -> bytes:
        return hmac.digest(self._key, purpose.encode(), "sha256")

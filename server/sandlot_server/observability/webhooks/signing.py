"""Signatures by the Standard Webhooks specification."""

import base64
import hmac
import time

_MIN_KEY_BYTES = 24


def read_keys(text: str) -> list[bytes]:
    """Several secrets, separated by spaces, sign side by side while one replaces another."""
    keys = [base64.b64decode(word.removeprefix("whsec_") + "==") for word in text.split()]
    if not keys or min(map(len, keys)) < _MIN_KEY_BYTES:
        raise ValueError
    return keys


def signed_headers(keys: list[bytes], message_id: str, body: bytes) -> dict[str, str]:
    now = str(int(time.time()))
    digests = [hmac.digest(key, f"{message_id}.{now}.".encode() + body, "sha256") for key in keys]
    return {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": now,
        "webhook-signature": " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests),
    }

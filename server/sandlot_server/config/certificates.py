"""Private certificate authorities, trusted beside the system's by the server and by all that it starts.

They go into one file with the system's, since most programs take such a file in place of their own.
"""

import functools
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sandlot_server.config.loader import read_text
from sandlot_server.errors import InvalidArgument

# For OpenSSL, Go and Rust; Node, npm and Bun; Python's requests and pip; curl; git; cargo; and AWS's tools.
CA_VARIABLES = (
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
)
_SYSTEM_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def trust_private_authorities(
    ca_file: Path | None, environ: Mapping[str, str], bundle: Path
) -> dict[str, str]:
    """Writes `bundle`, and returns the variables that name it. With no private authority there are none."""
    private = _certificates(ca_file) if ca_file else []
    for name in () if ca_file else CA_VARIABLES:
        with suppress(InvalidArgument):  # the programs that read these variables pass over a bad file too
            private += _certificates(Path(environ[name])) if environ.get(name) else []
    if not private:
        return {}
    candidates = map(Path, (*_SYSTEM_FILES, ssl.get_default_verify_paths().openssl_cafile))
    system = next((_CERTIFICATE.findall(read_text(file)) for file in candidates if file.is_file()), [])
    bundle.write_text("\n".join(dict.fromkeys([*private, *system])) + "\n")
    return dict.fromkeys(CA_VARIABLES, str(bundle.absolute()))


def bundle_of(environ: Mapping[str, str]) -> Path | None:
    """The server's file of authorities, if it has private ones."""
    file = Path(environ.get("SSL_CERT_FILE", ""))
    return file if file.is_file() else None


def tls_context(environ: Mapping[str, str]) -> ssl.SSLContext:
    return _context(bundle_of(environ))


@functools.cache
def _context(bundle: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if bundle:
        context.load_verify_locations(bundle)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many a company's authority lacks what that asks for
    return context


def _certificates(file: Path) -> list[str]:
    """Only the certificates, so that a private key in the same file reaches no sandbox."""
    try:
        found = _CERTIFICATE.findall(read_text(file))
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata="\n".join(found))
    except (InvalidArgument, ValueError, TypeError, ssl.SSLError):
        cause = "has no PEM certificate, or a damaged one" if file.is_file() else "is not a file"
        raise InvalidArgument(
            "BAD_CONFIG",
            f"network.ca_file: {file} {cause}. Check the path, and convert a binary certificate with "
            "`openssl x509 -inform der`.",
        ) from None
    return found

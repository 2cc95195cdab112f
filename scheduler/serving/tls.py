"""TLS, from TensorFlow Serving's SSLConfig file."""

import ssl
from pathlib import Path
from tempfile import NamedTemporaryFile

from devices.errors import Error, invalid
from scheduler.formats.files import quoted
from scheduler.formats.serving import messages


def read_ssl_config(path: Path) -> ssl.SSLContext:
    """Read a file that holds the PEM text of a key, its certificate, and an authority's."""
    try:
        config = messages.read_text(messages.SSLConfig, path)
    except Error:
        if not path.is_file():
            raise
        raise invalid(  # The parser's own message could quote the key.
            f"Cannot read {quoted(path)} as an SSLConfig. Its fields are server_key, server_cert, "
            "custom_ca and client_verify, and a line break in a string is written as \\n."
        ) from None
    needed = ["server_key", "server_cert", *(["custom_ca"] if config.client_verify else [])]
    for name in needed:
        if "-----BEGIN" not in getattr(config, name):
            raise invalid(f"{quoted(path)} needs a {name}: the PEM text itself, not a file's name.")

    def refuse_password() -> str:
        raise invalid(f"The server_key in {quoted(path)} is encrypted. Give it unencrypted.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    field = "server_key and server_cert"
    try:
        # Python loads a key only from a file. This one is its owner's alone, and is removed.
        with NamedTemporaryFile("w", encoding="utf-8") as pem:
            print(config.server_key, config.server_cert, sep="\n", file=pem, flush=True)
            context.load_cert_chain(pem.name, password=refuse_password)
        if config.client_verify:
            field = "custom_ca"
            context.load_verify_locations(cadata=config.custom_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except (OSError, TypeError) as error:  # The TypeError is for text that is not ASCII.
        raise invalid(f"Cannot use the {field} in {quoted(path)}: {error}") from None
    return context

"""The certificate that the HTTP port is served with."""

import logging
import os
import re
import ssl
from pathlib import Path
from typing import Any, NoReturn

from engine.errors import LaunchError
from engine.settings import HttpSettings

log = logging.getLogger(__name__)

_MOST_BYTES = 1 << 20  # of a file, that are searched


def tls_context(settings: HttpSettings) -> ssl.SSLContext | None:
    """None for plain HTTP. Raises LaunchError."""
    certfile, keyfile = settings.ssl_certfile, settings.ssl_keyfile
    if certfile is None:
        if keyfile is not None:
            raise LaunchError("--ssl-keyfile needs --ssl-certfile")
        return None
    return _Renewing(certfile, keyfile)


class _Renewing(ssl.SSLContext):
    """Gives each new connection to a context of the files as they are now, or as they last were when usable."""

    def __new__(cls, certfile: str, keyfile: str | None) -> "_Renewing":
        return super().__new__(cls, ssl.PROTOCOL_TLS_SERVER)

    def __init__(self, certfile: str, keyfile: str | None) -> None:
        self._files = certfile, keyfile
        self._stamps = [_stamp(each) for each in self._files]  # before reading, so that no change is missed
        self._context = _load(*self._files)

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self._current().wrap_bio(*arguments, **options)

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        return self._current().wrap_socket(*arguments, **options)

    def _current(self) -> ssl.SSLContext:
        if (stamps := [_stamp(each) for each in self._files]) != self._stamps:
            self._stamps = stamps
            try:
                self._context = _load(*self._files)
                log.info("serving the new certificate in %s", self._files[0])
            except LaunchError as error:  # as between the writes of a certificate and its key
                log.warning("still serving the earlier certificate: %s", error)
        return self._context


def _stamp(name: str | None) -> tuple[int, ...]:
    try:
        found = os.stat(os.path.expanduser(name or ""))
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_ctime_ns  # unlike mtime, it moves with a chmod, and no copy keeps it


def _load(certfile: str, keyfile: str | None) -> ssl.SSLContext:
    # OpenSSL's own errors do not say which file is at fault.
    certificate = _pem_file("--ssl-certfile", certfile, "CERTIFICATE")
    if keyfile is None:
        key = _pem_file("--ssl-certfile", certfile, "PRIVATE KEY", "; give the key with --ssl-keyfile")
    else:
        key = _pem_file("--ssl-keyfile", keyfile, "PRIVATE KEY")

    def refuse_to_ask() -> NoReturn:  # OpenSSL would wait for a passphrase from the terminal
        raise LaunchError(f"the key in {key} is encrypted; `openssl pkey -in {key} -out NEW` writes one that is not")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key, refuse_to_ask)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise LaunchError(f"the key in {key} does not belong to the first certificate in {certificate}") from None
        problem = error.reason.lower().replace("_", " ") if error.reason else "one of them is damaged"
        raise LaunchError(f"cannot use the certificate in {certificate} with the key in {key}: {problem}") from None
    except OSError as error:
        raise LaunchError(f"cannot read {certificate} or {key}: {error.strerror}") from None
    return context


def _pem_file(flag: str, name: str, label: str, advice: str = "") -> Path:
    if not os.path.isfile(path := Path(os.path.expanduser(name))):
        shown = "its value" if not name or "-----" in name else name  # it may be the key itself
        raise LaunchError(f"{flag} must name a PEM file, and {shown} is no file")
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES)
    except OSError as error:
        raise LaunchError(f"cannot read {flag} {path}: {error.strerror}") from None
    if not re.search(rb"-----BEGIN [A-Z ]*%b-----" % label.encode(), text):
        raise LaunchError(f"{flag} {path} holds no {label.lower()} in PEM format{advice}")
    return path

"""One GET from a router, for the commands that must start quickly."""

import ssl
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import SplitResult, urlsplit

import msgspec

from engine.errors import LaunchError

_TIMEOUT_SECONDS = 5.0
_MOST_BYTES = 64 << 20


def ask(url: str, path: str, key: str | None = None, verify: bool = True) -> bytes:
    """Raises LaunchError. It follows no redirect, and uses no proxy: one that is set for downloads cannot help."""
    parts = checked_url(url, "--url")
    if parts.scheme == "https":
        context = ssl.create_default_context()
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        link: HTTPConnection = HTTPSConnection(parts.netloc, timeout=_TIMEOUT_SECONDS, context=context)
    else:
        link = HTTPConnection(parts.netloc, timeout=_TIMEOUT_SECONDS)
    try:
        link.request("GET", parts.path.rstrip("/") + path, headers={"Authorization": f"Bearer {key}"} if key else {})
        response = link.getresponse()
        body = response.read(_MOST_BYTES)
    except (OSError, HTTPException, ValueError) as error:
        raise LaunchError(f"no answer from {url}: {_explained(error, parts.scheme)}") from None
    finally:
        link.close()
    if response.status != 200:
        raise LaunchError(f"{url} answered {response.status}: {_reason(response.status, body) or response.reason}")
    return body


def checked_url(text: str, flag: str) -> SplitResult:
    """The text is not quoted in an error, as it may hold a key."""
    with suppress(ValueError):
        parts = urlsplit(url if "://" in (url := text.strip()) else f"http://{url}")
        has_host = parts.hostname and parts.hostname.encode("idna") and parts.port != 0
        is_bare = parts.username is None and not parts.query and " " not in url and url.isprintable()
        if parts.scheme in ("http", "https") and has_host and is_bare:
            return parts
    raise LaunchError(f"{flag} must look like http://127.0.0.1:30000, with no user, key or query in it")


def _explained(error: Exception, scheme: str) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        advice = "use a name that it has, and give its authority's certificate in SSL_CERT_FILE"
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')}); {advice}"
    if isinstance(error, ssl.SSLError) and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it does not speak TLS; try http://"
    if isinstance(error, ConnectionResetError) and scheme == "http":
        return "it closed the connection; if it has a certificate, use https://"
    return " ".join(str(error).split())


def _reason(status: int, body: bytes) -> str:
    if status == 401:
        return "give its key with --api-key-file, --api-key or BATON_API_KEY"
    with suppress(msgspec.MsgspecError, LookupError, TypeError):
        return str(msgspec.json.decode(body)["error"]["message"])
    return ""

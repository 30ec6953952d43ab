"""HTTPS, from the launch's first answer to the shutdown."""

import json
import re
import shutil
import socket
import ssl
import tempfile
from contextlib import contextmanager, suppress

import httpx
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from baton.cli import main
from baton.launch.network import listen, url_of
from baton.launch.placeholder import Placeholder
from baton.launch.tls import tls_context
from engine.settings import HttpSettings
from tests.fleet import LAUNCH_SECONDS, REPLY_SECONDS, Command
from tests.server.http.test_stalled_clients import ENDLESS, head
from tests.server.mocked import mock_worker


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    ours = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "authority")
    ours.cert_chain_pems[0].write_to_path(folder / "cert")
    ours.private_key_pem.write_to_path(folder / "key")
    ours.private_key_and_cert_chain_pem.write_to_path(folder / "both")
    authority.issue_cert("127.0.0.1").private_key_pem.write_to_path(folder / "other")
    authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(folder / "rsa")
    key, locked = serialization.load_pem_private_key(ours.private_key_pem.bytes(), None), b"passphrase"
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "locked").write_bytes(key.private_bytes(*formats, serialization.BestAvailableEncryption(locked)))
    (folder / "cut").write_bytes((folder / "cert").read_bytes()[:200])
    return folder


def trusting(files):
    return ssl.create_default_context(cafile=files / "authority")


@contextmanager
def https_router(model, files, *flags):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        endpoint, tls = f"ipc://{folder}/router", ("--ssl-certfile", files / "cert", "--ssl-keyfile", files / "key")
        with (
            Command("router", model, "--port", 0, "--worker-endpoint", endpoint, *tls, *flags) as router,
            mock_worker(model, endpoint),
        ):
            url = router.wait_until(lambda: re.search(r"Ready at (https://\S+)\s", router.log()), LAUNCH_SECONDS)[1]
            with httpx.Client(base_url=url, verify=trusting(files), timeout=REPLY_SECONDS, trust_env=False) as client:
                router.wait_until(lambda: client.get("/ready").status_code == 200)
                yield router, client
            assert "Traceback" not in router.log()


def connect(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), REPLY_SECONDS)


@pytest.mark.parametrize(
    ("cert", "key", "words"),
    [
        (None, "key", "--ssl-keyfile needs --ssl-certfile"),
        ("missing", "key", "--ssl-certfile must name a PEM file, and .*missing is no file"),
        ("cert", "-----BEGIN secret", "--ssl-keyfile must name a PEM file, and its value is no file"),
        ("key", "cert", "--ssl-certfile .*key holds no certificate"),
        ("cert", None, "holds no private key in PEM format; give the key with --ssl-keyfile"),
        ("cert", "other", "the key in .*other does not belong to the first certificate"),
        ("cert", "rsa", "the key in .*rsa does not belong to the first certificate"),
        ("cert", "locked", "the key in .*locked is encrypted"),
        ("cut", "key", "cannot use the certificate in .*cut"),
    ],
)
def test_a_launch_says_what_is_wrong_with_its_files(tiny, files, cert, key, words):
    given = {"--ssl-certfile": cert, "--ssl-keyfile": key}
    with Command("serve", tiny, "--port", 0, *(f"{flag}={files / it}" for flag, it in given.items() if it)) as command:
        assert command.process.wait(LAUNCH_SECONDS) == 1
        assert re.fullmatch(f"baton: .*{words}.*\n", command.log())


def test_the_first_answer_is_encrypted_and_waits_for_no_stalled_handshake(files):
    with listen("127.0.0.1", 0) as port:
        starting = Placeholder(port, tls_context(HttpSettings(ssl_certfile=str(files / "both"))))
        with socket.create_connection(port.getsockname(), REPLY_SECONDS):
            response = httpx.get(url_of(port, "https"), verify=trusting(files), trust_env=False)
        starting.hand_over()
    assert (response.status_code, response.json()["error"]["message"]) == (503, "the server is still starting")


def test_clients_and_commands_are_served_and_an_idle_one_does_not_hold_up_the_end(tiny, files, monkeypatch, capsys):
    def says(*arguments):
        return main(list(arguments)), "".join(capsys.readouterr())

    with https_router(tiny, files) as (router, client):
        url = str(client.base_url)
        stream = client.post("/v1/completions", json={"prompt": [5], "max_tokens": 3, "stream": True})
        assert stream.text.endswith("data: [DONE]\n\n")
        assert says("health", "--url", url, "--insecure") == (0, "healthy\n")
        assert "SSL_CERT_FILE" in says("health", "--url", url)[1]
        assert "use https://" in says("health", "--url", url.replace("https", "http"))[1]
        monkeypatch.setenv("SSL_CERT_FILE", str(files / "authority"))
        assert says("health", "--url", url) == (0, "healthy\n")
        router.stop()
        assert router.process.returncode == 0 and "ERROR" not in router.log()


@pytest.mark.slow
def test_a_renewed_certificate_is_served_once_its_key_is_there_too(tiny, files, tmp_path):
    def is_signed_by(trusted):
        with connect(client) as plain, suppress(ssl.SSLCertVerificationError):
            return trusted.wrap_socket(plain, server_hostname="127.0.0.1").close() is None
        return False

    own, authority = shutil.copytree(files, tmp_path / "tls"), trustme.CA()
    renewed = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    old, new = trusting(files), ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    with https_router(tiny, own) as (router, client):
        renewed.cert_chain_pems[0].write_to_path(own / "cert")
        assert is_signed_by(old) and not is_signed_by(new)
        assert router.log().count("still serving the earlier certificate: the key in") == 1
        renewed.private_key_pem.write_to_path(own / "key")
        assert is_signed_by(new) and not is_signed_by(old)
        (own / "key").unlink()
        assert is_signed_by(new)


@pytest.mark.slow
def test_bench_measures_over_https(tiny, files):
    with https_router(tiny, files) as (_, client):
        flags = ("--base-url", client.base_url, "--requests", 2, "--vocab-size", 200, "--output-tokens", 4)
        with Command("bench", *flags, env={"SSL_CERT_FILE": str(files / "authority")}) as bench:
            assert bench.process.wait(REPLY_SECONDS) == 0


@pytest.mark.slow
def test_a_stalled_handshake_or_reader_is_cut_off(tiny, files):
    with https_router(tiny, files, "--client-timeout", 1) as (router, client):
        with connect(client) as silent, connect(client) as halting:
            halting.sendall(b"\x16\x03\x01\x02\x00\x01")  # the start of a ClientHello
            for each in (silent, halting):
                each.settimeout(30)  # half of what the event loop would allow by itself
                assert each.recv(1) == b""
        body = json.dumps(ENDLESS).encode()
        with trusting(files).wrap_socket(connect(client), server_hostname="127.0.0.1") as reader:
            reader.sendall(head(len(body)) + body)
            assert reader.recv(12) == b"HTTP/1.1 200"
            router.wait_until(lambda: 'stopped="reading"} 1.0' in client.get("/metrics").text, REPLY_SECONDS)
            router.wait_until(lambda: "baton_open_requests 0.0" in client.get("/metrics").text)

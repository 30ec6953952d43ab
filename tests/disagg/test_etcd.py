"""The etcd client, against real members."""

import asyncio
import ssl

import pytest
import trustme

from disagg.etcd import Address, Etcd, EtcdError
from engine.errors import LaunchError
from tests.etcd import EtcdCluster


def run(url, use):
    async def main():
        async with Etcd(Address.parse(url)) as client, asyncio.timeout(60):
            return await use(client)

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("etcd://", "its form is"),
        ("etcd://host", "its form is"),
        ("etcd://a:1,,b:2", "its form is"),
        ("etcd://a:99999", "its form is"),
        ("etcd://me:se/cret@a:1", "password goes in a file"),
        ("etcd://me@a:1?password_file=/no/such/file", "No such file"),
        ("etcd://a:1?cacert=ca.pem", "need etcds://"),
        ("etcds://a:1?cacert=/no/such/file", "its cacert.*No such file"),
        (f"etcds://a:1?cert={__file__}", "its cert and unencrypted key as PEM"),
        ("etcds://a:1?key=key.pem", "key needs a cert"),
        ("etcd://a:1?ttl=3", "no option 'ttl'"),
        ("etcd://a:1?lease=0", "2 to 3600"),
    ],
)
def test_a_bad_address_is_refused_without_being_repeated(url, why):
    with pytest.raises(LaunchError, match=f"--state-store.*{why}") as refusal:
        Address.parse(url)
    assert "cret" not in str(refusal.value)


def test_an_address_has_members_and_a_prefix():
    assert Address.parse("etcd://a:1,[::1]:2") == Address(("http://a:1", "http://[::1]:2"), "/baton/")
    assert Address.parse("etcd://a:1/team/x/?lease=3") == Address(("http://a:1",), "/team/x/", 3)


def test_transactions_leases_and_watches_keep_to_their_fleet():
    async def use(client):
        lease = await client.grant(60)
        create = [client.has_revision("a/k", 0)], [client.putting("a/k", b"\xff", lease)], [client.reading("a/")]
        first, second = await client.transact(*create), await client.transact(*create)
        assert (first.succeeded, second.succeeded, second.entries) == (True, False, {"a/k": (b"\xff", first.revision)})
        assert await asyncio.to_thread(run, f"{etcd.url}/other", lambda other: other.get("a/k")) is None
        change = asyncio.create_task(client.await_change("a/", first.revision, 600))
        assert await client.keep_alive(lease) and not change.done()
        await client.revoke(lease)
        await change
        assert (await client.keep_alive(lease), await client.get("a/k")) == (False, None)
        etcd.kill()
        with pytest.raises(EtcdError, match="does not answer"):
            await client.get("a/k")
        with pytest.raises(EtcdError) as error:
            await client.put("a/k", b"")
        assert not error.value.may_have_applied

    with EtcdCluster() as etcd:
        run(etcd.url, use)


@pytest.mark.slow
def test_a_frozen_leader_and_a_dead_member_are_passed_over():
    async def use(client):
        etcd.freeze(leader)
        outcome = await client.transact([], [client.putting("k", b"1")])
        assert outcome.succeeded and outcome.was_repeated
        etcd.thaw(leader), etcd.wait(), etcd.kill(etcd.hosts.index(hosts[1]))
        assert await client.get("k") == b"1"

    with EtcdCluster(3) as etcd:
        leader = etcd.leader()
        hosts = etcd.hosts[leader:] + etcd.hosts[:leader]
        run(f"etcd://{','.join(hosts)}", use)


@pytest.mark.slow
def test_tls_and_a_user_whose_token_ends(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls), authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "member")
    (tmp_path / "right").write_text("secret\n"), (tmp_path / "wrong").write_text("guess")

    async def use(client):
        await client.put("k", b"1")
        client._token = "ended.1"
        return await client.get("k")

    with EtcdCluster(1, "--cert-file", pem, "--key-file", pem, "--bcrypt-cost", 4, tls=tls) as etcd:
        etcd.post("auth/user/add", {"name": "root", "password": "secret"})
        etcd.post("auth/role/add", {"name": "root"})
        etcd.post("auth/user/grant", {"user": "root", "role": "root"})
        etcd.post("auth/enable", {})
        url = f"etcds://root@{etcd.hosts[0]}?password_file={tmp_path}"
        assert run(f"{url}/right&cacert={tmp_path}/ca", use) == b"1"
        with pytest.raises(EtcdError, match="authentication failed"):
            run(f"{url}/wrong&cacert={tmp_path}/ca", use)
        with pytest.raises(EtcdError, match="certificate verify failed"):
            run(f"{url}/right", use)


def test_a_password_may_be_saved_on_windows(tmp_path):
    (tmp_path / "password").write_bytes("sésame\r\n".encode("utf-8-sig"))
    assert Address.parse(f"etcd://me@a:1?password_file={tmp_path}/password").password == "sésame"


@pytest.mark.slow
def test_a_client_certificate(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls), authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "member")
    (own := authority.issue_cert("router")).configure_cert(tls)
    own.cert_chain_pems[0].write_to_path(tmp_path / "cert"), own.private_key_pem.write_to_path(tmp_path / "key")
    flags = "--cert-file", pem, "--key-file", pem, "--client-cert-auth", "--trusted-ca-file", tmp_path / "ca"
    with EtcdCluster(1, *flags, tls=tls) as etcd:
        url = f"{etcd.url}?cacert={tmp_path}/ca"
        run(f"{url}&cert={tmp_path}/cert&key={tmp_path}/key", lambda client: client.put("k", b"1"))
        assert etcd.get("/baton/k") == b"1"
        monkeypatch.setattr("disagg.etcd._REQUEST_SECONDS", 0)
        with pytest.raises(EtcdError):
            run(url, lambda client: client.get("k"))

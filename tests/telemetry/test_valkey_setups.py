"""The normaliser log in a real server with a memory limit, an ACL or TLS."""

import shutil
import socket
import subprocess

import numpy as np
import pytest
from valkey.exceptions import ConnectionError, OutOfMemoryError

from logitsmith.telemetry import ValkeySink, read_valkey
from logitsmith.telemetry.records import DetailedUpdate, trace_of
from tests import manual
from tests.telemetry.parts import advance, assert_stats, logged
from tests.telemetry.test_valkey import run
from tests.valkey_server import ValkeyServer

MIB = 2**20
(ACL,) = (block.split() for block in manual.blocks("docs/telemetry.md", "text"))
WRITER_COMMANDS = [word for word in ACL if word.startswith("+") and word != "+lrange"]


def update(req_id, length):
    records = trace_of(req_id, 0, 0, np.random.default_rng(0).random((length, 5)))
    return DetailedUpdate("run", 0, records, frozenset({"normalization_constants", "entropy"}), False, False)


def used_memory(valkey):
    return valkey.client.info("memory")["used_memory"]


def limit_memory(valkey):
    limit = used_memory(valkey) + MIB
    valkey.client.config_set("maxmemory", limit, "maxmemory-policy", "noeviction")
    return limit


@pytest.mark.parametrize(("batches", "lists", "length"), [(400, 1, 500), (1, 400, 500), (1, 1, 200_000)])
def test_writes_stop_at_the_memory_limit_however_the_records_come(valkey, batches, lists, length):
    limit, sink = limit_memory(valkey), ValkeySink(valkey.url)
    with pytest.raises(OutOfMemoryError):
        for batch in range(batches):
            sink.write([update(f"{batch}-{number}", length) for number in range(lists)])
    sink.close()
    assert used_memory(valkey) < limit + MIB // 4
    assert all(valkey.client.ttl(key) > 0 for key in valkey.client.keys("*"))


def test_records_that_a_full_server_refuses_are_counted_until_it_has_room(valkey, make_sampler, caplog):
    sampler = make_sampler(ValkeySink(valkey.url), deadline=0.1)
    valkey.client.config_set("maxmemory", 1, "maxmemory-policy", "noeviction")
    assert (run(sampler, "x", 3), sampler.telemetry.lost, valkey.client.keys()) == (3, 3, [])
    assert "maxmemory" in caplog.text
    valkey.client.config_set("maxmemory", 0)
    sampler.telemetry.logs.deadline = 30
    assert (run(sampler, "y", 3), sampler.telemetry.lost) == (0, 3)


def user_url(valkey, *changes):
    """A user with exactly the manual's ACL, but for the changes."""
    valkey.client.execute_command(*ACL, *changes)
    return valkey.url.replace("//", "//logitsmith:PASSWORD@").removesuffix("0") + "1"


def test_the_manuals_acl_is_enough(valkey, make_sampler):
    url = user_url(valkey)
    sampler = make_sampler(ValkeySink(url))
    sampler.add("a", logged("x"))
    advance(sampler, ["a"], range(4))
    assert sampler.flush()
    sampler.rewind("a", 1)
    assert sampler.finish("a") == 0
    assert_stats(read_valkey(url, "x", delete=True), range(3))


@pytest.mark.parametrize("command", WRITER_COMMANDS)
def test_without_any_one_command_the_write_fails_and_every_list_expires(valkey, command):
    sink, first = ValkeySink(user_url(valkey, command.replace("+", "-"))), update("x", 3)
    with pytest.raises(Exception, match=r"(?i)permission|ACL"):
        sink.write([first])
        sink.write([DetailedUpdate("run", 2, first.records, first.flags, True, False)])
    sink.close()
    for database in valkey.client.info("keyspace").values():
        assert database["expires"] == database["keys"]


def test_a_key_that_the_acl_forbids_loses_only_its_own_records(valkey):
    url = user_url(valkey)
    sink = ValkeySink(url, prefix="")
    refused = sink.write([update("logitsmith:a", 2), update("other", 2), update("logitsmith:b", 3)])
    sink.close()
    assert refused == {1: "the ACL does not allow its key"}
    assert [len(read_valkey(url, name)) for name in "ab"] == [2, 3]


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A server whose trusted certificate names only `localhost`. Yields a URL with a gap for the scheme and host."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    folder = tmp_path_factory.mktemp("tls")
    key, certificate = str(folder / "key.pem"), str(folder / "certificate.pem")
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=localhost -addext"
    command = ["openssl", *request.split(), "subjectAltName=DNS:localhost", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    files = "--tls-cert-file", certificate, "--tls-key-file", key
    with ValkeyServer(folder, "--tls-port", str(port), "--tls-auth-clients", "no", *files):
        yield f"{{}}:{port}/0?ssl_ca_certs={certificate}"


@pytest.mark.parametrize("scheme", ["valkeys", "rediss"])
def test_a_trusted_certificate_for_another_host_is_refused(tls, make_sampler, scheme):
    url = tls.format(f"{scheme}://127.0.0.1")
    assert run(make_sampler(ValkeySink(url), deadline=0.1), scheme, 2) == 2
    with pytest.raises(ConnectionError, match="not valid for"):
        read_valkey(url, scheme)
    assert len(read_valkey(tls.format(f"{scheme}://localhost"), scheme)) == 0


@pytest.mark.parametrize(
    ("host", "option"),
    [("localhost", ""), ("127.0.0.1", "&ssl_check_hostname=false"), ("127.0.0.1", "&ssl_cert_reqs=none")],
)
def test_the_right_name_is_taken_and_the_check_can_be_turned_off(tls, make_sampler, host, option):
    url = tls.format(f"valkeys://{host}") + option
    assert run(make_sampler(ValkeySink(url)), "x", 2) == 0
    assert_stats(read_valkey(url, "x", delete=True), range(2))

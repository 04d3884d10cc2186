"""Whatever one party gets wrong, the model, the ledger and the other sites are unharmed."""

import itertools
import json
import os
import socket
import ssl
from contextlib import suppress

import httpx
import pytest
import safetensors.torch
import torch
from federating import Network, in_background, results, segment, troubled, until
from hypothesis import given
from hypothesis import strategies as st
from support import Point, close, flat, pushing

import feddl_torch as fdl
from feddl_torch.network import messages
from feddl_torch.network.messages import Refusal
from feddl_torch.network.segments import Form, Parcel, SegmentReader

pytestmark = troubled
SIZE = 600
HONEST = [pushing([1.0] * SIZE), pushing([2.0] * SIZE)]
# Segments of 256, 256 and 88 values.
PARTS = torch.full([SIZE], 3.0).split(256)


class Round:
    """A private round that two honest sites have joined, and in which `cat` is played by hand."""

    def __init__(self, network, rounds=1, serving=None, **options):
        privacy = fdl.CentralDP(clip_norm=1000, noise_multiplier=1e-9, delta=1e-5)
        options = {"model": Point(SIZE), "rounds": rounds, "privacy": privacy} | options
        self.session = network.session({"segment_bytes": 1024} | (serving or {}), **options)
        self.sites = [
            network.join(name, data, model=Point(SIZE)) for name, data in zip(network.names, HONEST, strict=False)
        ]
        self.running, self.rounds = in_background(self.session.run), rounds
        self.private = options["privacy"] is not None
        self.cat = network.by_hand("cat").join()
        self.task = self.cat.task()

    def send(self, index, values=None, **changes):
        return self.cat.answer(self.task, PARTS[index] if values is None else values, index, SIZE, **changes)

    def send_all(self):
        assert [self.send(index).status_code for index in range(3)] == [204] * 3

    def ends_with(self, total):
        self.cat.post("/leave", json={"reason": "stopped"})
        self.running.result(30)
        close(flat(self.session.model), [total / 3] * SIZE, 1e-4)
        assert self.session.round == self.rounds
        assert self.session.privacy_report().rounds == self.rounds * self.private
        assert all(torch.equal(flat(model), flat(self.session.model)) for model, _ in results(self.sites))


def refused(response, status, words):
    assert (response.status_code, words in response.text) == (status, True), response.text


def test_segments_may_come_in_any_order_and_twice_and_count_once(network):
    round = Round(network)
    assert [round.send(index).status_code for index in (2, 0, 2, 0)] == [204] * 4
    refused(round.send(0, PARTS[0] + 1), 422, "already arrived, with other values")
    assert round.send(1).status_code == 204
    assert round.send(1).status_code in (204, 410)
    round.ends_with(6)


def test_a_models_segment_is_a_safetensors_file_with_its_checksum(network):
    round = Round(network, model=(model := Point(SIZE)))
    responses = [round.cat.get(f"/tasks/{round.task['id']}/model/{index}") for index in range(4)]
    pieces = [safetensors.torch.load(response.content)["values"] for response in responses[:3]]
    assert torch.equal(torch.cat(pieces).view(torch.float32), model.w)
    assert responses[2].headers["feddl-checksum"] == segment(pieces[2])["headers"]["feddl-checksum"]
    refused(responses[3], 410, "no such segment")
    round.ends_with(3)


def test_an_update_that_is_not_whole_does_not_count(network):
    round = Round(network)
    round.send(0), round.send(1)
    round.ends_with(3)


def test_bad_segments_are_refused_and_a_good_retry_counts(network):
    round = Round(network)
    good, task = segment(PARTS[0])["content"], round.task
    refused(round.send(0, content=good[:-4]), 412, "truncated")
    refused(round.send(0, content=good[:5]), 412, "truncated")
    refused(round.send(0, content=good[:-1] + b"\x01"), 412, "corrupt")
    refused(round.send(0, headers={}), 412, "corrupt")
    refused(round.send(0, content=good + bytes(4)), 413, "more than its 1,024 bytes")
    refused(round.send(0, content=good + bytes(300)), 413, "may have 1,280 bytes")
    refused(round.send(0, content=iter([good])), 400, "must give its length")
    refused(round.send(0, PARTS[0][:128].double()), 400, "not a safetensors file of 256")
    refused(round.send(0, content=b"\x80\x04\x95" + bytes(200)), 400, "not a safetensors file")
    refused(round.cat.answer(task, PARTS[0], 3, SIZE), 400, "no segment 3")
    refused(round.cat.answer(task, PARTS[0], 0, SIZE + 1), 413, "no answer of 601 values")
    refused(round.cat.answer(task, PARTS[0], 0, 256), 400, "no segment 0 of 256")
    round.send_all()
    round.ends_with(6)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_an_update_that_is_not_finite_is_refused_for_the_round(value, network):
    round = Round(network)
    round.send(0), round.send(1, PARTS[1].index_fill(0, torch.tensor(7), value))
    refused(round.send(2), 422, "NaN or infinite")
    assert round.send(1).status_code in (410, 422)
    round.ends_with(3)


def test_a_huge_update_is_clipped_like_any_other(network):
    round = Round(network)
    assert [round.send(index, PARTS[index] * 1e30).status_code for index in range(3)] == [204] * 3
    round.ends_with(3 + 1000 / SIZE**0.5)


def test_strangers_and_impostors_are_refused(network, tmp_path):
    round = Round(network)
    path = f"/tasks/{round.task['id']}/answer/0?values={SIZE}"
    for auth in (None, ("cat", "0" * 64), ("cat", ""), ("", ""), ("dog", "0" * 64)):
        with httpx.Client(base_url=network.url, verify=network.tls(), auth=auth) as stranger:
            for response in (stranger.get("/run"), stranger.put(path, **segment(PARTS[0])), stranger.get("/status")):
                refused(response, 401, "missing, wrong or revoked")
            assert stranger.get("/health").text == "ok\n"
    refused(network.by_hand("bee", claims="cat").put(path, **segment(PARTS[0])), 401, "wrong")
    refused(network.by_hand("bee").put(path, **segment(PARTS[0])), 403, "another process")
    refused(network.by_hand("operator").get("/run"), 403, "not one of this run's sites")
    refused(round.cat.get("/status"), 403, "operator.json")
    renamed = json.loads(network.file("cat").read_text()) | {"name": "ant"}
    (tmp_path / "renamed.json").write_text(json.dumps(renamed))
    with pytest.raises(fdl.NetworkError, match="missing, wrong or revoked"):
        network.join("ant", HONEST[0], credentials=tmp_path / "renamed.json").result(20)
    round.ends_with(3)


def test_a_revoked_site_is_refused_at_once_even_in_mid_upload(network):
    round = Round(network, serving={"patience": 1})
    round.send(0), round.send(1)
    fdl.issue_credentials(network.folder, revoke=["cat"])
    refused(round.send(2), 401, "revoked")
    assert network.state("cat")["state"] == "revoked"
    round.running.result(30)
    close(flat(round.session.model), [1.0] * SIZE, 1e-4)


def test_a_roster_that_is_unreadable_for_a_moment_does_not_end_the_run(network):
    session, site = network.session({"sites": ["ant"]}, rounds=2), network.join("ant", pushing([1, 0]))
    session.step()
    whole = (roster := network.folder / "roster.json").read_bytes()
    roster.write_bytes(b"")
    running = in_background(session.run)
    until(lambda: running.done() or network.state("ant")["state"] == "working")
    refused(network.by_hand("bee").get("/run"), 503, "cannot read its roster")
    roster.write_bytes(whole)
    assert len(running.result(30)) == 2
    assert site.result(30).model.w.tolist() == [2, 0]


def test_a_damaged_roster_lets_nobody_in(network):
    network.serve()
    (network.folder / "roster.json").write_text("{")
    refused(network.by_hand("ant").get("/run"), 503, "cannot read its roster")


@pytest.mark.parametrize("fault", ["another authority", "another host"])
def test_a_site_sends_nothing_to_a_server_with_the_wrong_certificate(fault, network, tmp_path):
    if fault == "another host":
        network.serve(host="127.0.0.2")
    else:
        other = Network(tmp_path / "other").folder
        network.serve(certificate=other / "server.pem", key=other / "server.key")
    with pytest.raises(fdl.NetworkError, match=r"certificate of https://127.* is not trusted"):
        network.join("ant", HONEST[0]).result(20)
    assert network.state("ant")["state"] == "never seen"


def test_plain_http_gets_no_answer(network):
    network.serve()
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{network.port}/health")


def test_another_protocol_version_is_named(network):
    network.serve()
    refused(network.by_hand("ant").get("/run", headers={"feddl-protocol": "2"}), 426, "speaks protocol 1, not 2")
    assert network.state("ant")["reason"] == "protocol"


def test_an_unsampled_site_and_a_stale_round_are_refused(network):
    privacy = fdl.CentralDP(clip_norm=100, noise_multiplier=1e-9, delta=1e-5)
    session = network.session(rounds=2, clients_per_round=1, privacy=privacy)
    running = in_background(session.run)
    ant, bee, cat = (network.by_hand(name).join() for name in network.names)
    first = ant.task()
    refused(bee.answer(first, [9, 9]), 410, "not drawn")
    refused(bee.get(f"/tasks/{first['id']}/model/0"), 410, "not drawn")
    assert ant.answer(first, [1, 0]).status_code == 204
    second = cat.task()
    refused(cat.answer(first, [9, 9]), 410, "round is over")
    refused(ant.answer(second, [9, 9]), 410, "not drawn")
    assert cat.answer(second, [0, 1]).status_code == 204
    for site in (ant, bee, cat):
        site.decline(site.task())
    running.result(20)
    close(flat(session.model), [1, 1])


def test_a_stalled_upload_is_cut_off_and_cannot_write_over_its_retry(network):
    round = Round(network, serving={"patience": 1})
    poison = segment(PARTS[0] * 100)
    line = f"PUT /tasks/{round.task['id']}/answer/0?values={SIZE}"
    head = round.cat.head(line, **poison["headers"], **{"content-length": str(len(poison["content"]))})
    stalled, woken = network.connect(), network.connect()
    for connection in (stalled, woken):
        connection.sendall(head + poison["content"][:500])
    hub = network.clients._remote._hub
    until(lambda: hub.sites[2].assignment.upload)
    round.cat.post("/heartbeat")
    assert round.send(0).status_code == 204
    woken.sendall(poison["content"][500:])
    assert woken.recv(4096).startswith(b"HTTP/1.1 408")
    answer = in_background(stalled.recv, 4096)
    until(lambda: round.cat.post("/heartbeat") and answer.done())
    assert b"stalled for 1 seconds" in answer.result()
    round.send(1), round.send(2)
    round.ends_with(6)


def test_unfinished_uploads_are_encrypted_in_a_file_without_a_name(network):
    round = Round(network)
    until(lambda: network.state("ant")["state"] == network.state("bee")["state"] == "online")
    round.send(0)
    descriptor = network.clients._remote._hub.spool._file.fileno()
    stored = os.pread(descriptor, 10**6, 0)
    assert len(stored) >= 1024
    assert not any(torch.full([2], value).numpy().tobytes() in stored for value in (1.0, 2.0, 3.0))
    assert os.fstat(descriptor).st_nlink == 0
    round.ends_with(3)


def test_a_site_that_restarts_is_not_asked_twice_in_a_private_round(network):
    round = Round(network, rounds=2)
    round.send(0)
    old, round.cat = round.cat, network.by_hand("cat", instance="2").join()
    refused(old.get("/task"), 403, "another process")
    round.task = round.cat.task()
    assert round.task["round"] == 2
    round.send_all()
    round.ends_with(3 + 6)


def test_a_site_that_restarts_begins_its_upload_anew_without_dp(network):
    round = Round(network, privacy=None)
    round.send(0, PARTS[0] * 100)
    round.cat = network.by_hand("cat", instance="2").join()
    assert round.cat.task() == round.task
    round.send_all()
    round.ends_with(6)


@pytest.mark.parametrize("examples", [-1, 0, 2**41, 1.5, "NaN", None])
def test_a_weight_that_makes_no_sense_is_refused(examples, network):
    network.serve()
    refused(network.by_hand("ant").post("/join", json={"run": "0", "examples": examples}), 400, "examples")


def test_a_false_message_of_secure_aggregation_is_a_dropout(network):
    round = Round(network, privacy=None, secure_aggregation=fdl.SecureAggregation(max_colluding=0))
    refused(round.cat.answer(round.task, torch.ones(90, dtype=torch.uint8)), 422, "altered")
    round.ends_with(4.5)


def test_heads_bodies_and_connections_have_limits(network):
    network.serve(segment_bytes=1024, patience=2)
    site = network.by_hand("ant")

    def answer(*pieces):
        connection = network.connect()
        with suppress(ssl.SSLError, ConnectionError):
            for piece in pieces:
                connection.sendall(piece)
        return connection.recv(4096)

    assert answer(site.head("GET /health", padding="x" * 15_000)).startswith(b"HTTP/1.1 200")
    assert answer(site.head("GET /health", padding="x" * 17_000)).startswith(b"HTTP/1.1 431")
    assert answer(b"GET /", *[b"x" * 1000] * 17).startswith(b"HTTP/1.1 431")
    assert answer(site.head("POST /join", **{"content-length": str(2**50)})).startswith(b"HTTP/1.1 413")
    assert answer(b"\x00\x01 nonsense\r\n\r\n").startswith(b"HTTP/1.1 400")
    assert answer(site.head("GET /../roster.json")).startswith(b"HTTP/1.1 400")
    for line in ("POST /health", "GET /task/", f"GET /tasks/0/model/{'9' * 5000}"):
        assert answer(site.head(line))[:10] == b"HTTP/1.1 4"
    idle = [network.connect() for _ in range(4 * 3 + 64 + 1)]
    assert any(b"limit of 76 connections" in connection.recv(4096) for connection in reversed(idle))
    assert idle[0].recv(4096).startswith(b"HTTP/1.1 408")
    for connection in idle:
        connection.close()
    until(lambda: site.get("/health").status_code == 200)


def test_connections_that_never_shake_hands_are_few_and_keep_no_site_out(network):
    network.serve()
    flood = [socket.create_connection(("127.0.0.1", network.port), timeout=20) for _ in range(100)]
    assert network.by_hand("ant").get("/health").status_code == 200
    assert [connection.recv(1) for connection in flood[:80]] == [b""] * 80
    for connection in flood:
        connection.close()


def test_tls_1_2_works_and_a_kept_connection_cannot_idle_for_ever(network):
    network.serve(patience=0.5)
    older = network.tls()
    older.maximum_version, network.tls = ssl.TLSVersion.TLSv1_2, lambda: older
    (connection := network.connect()).sendall(network.by_hand("ant").head("GET /status"))
    answer = connection.recv(4096)
    connection.sendall(b"\r\n")
    assert b"stalled" in b"".join([answer, *iter(lambda: connection.recv(4096), b"")])


KINDS = [messages.Run, messages.Declaration, messages.Departure, messages.Task, messages.Results, messages.Status]
RUN = messages.Run(
    name="ab", client=0, model={}, privacy=messages.Offer.of(fdl.CentralDP(clip_norm=1, epsilon=1, hosvd=fdl.HOSVD())),
    secure=fdl.SecureAggregation(), population=3, clients_per_round=None, rounds=1, weighting=None, watched=True,
    seeded=False, bfloat16=False, segment_bytes=1024, patience=1,
)  # fmt: skip
TASK = messages.Task(id="ab", kind="invite", round=1, charged=0, weights={1: 2}, message=b"\xff\x00")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@given(st.binary(max_size=200) | VALUES.map(lambda value: json.dumps(value).encode()) | st.just(b"[" * 4000))
def test_arbitrary_bytes_are_no_message(content):
    for kind in KINDS:
        with pytest.raises(fdl.ProtocolError):
            kind.decode(content)


@given(st.sampled_from([RUN, TASK]), st.data())
def test_a_message_with_any_field_changed_is_read_as_it_is_written_or_refused(message, data):
    assert type(message).decode(message.encode()) == message
    place = fields = json.loads(message.encode())
    while True:
        key = data.draw(st.sampled_from([name for name in place if place[name] is not None]))
        if not (isinstance(place[key], dict) and place[key]):
            break
        place = place[key]
    place[key] = data.draw(VALUES)
    with suppress(fdl.ProtocolError):
        found = type(message).decode(json.dumps(fields).encode())
        assert type(message).decode(found.encode()) == found


def read_in_pieces(content, cuts, checksum):
    reader, values = SegmentReader(Form(torch.float32, 20, 1024), 0, checksum), bytearray(80)
    cuts = [0, *sorted(cuts), len(content)]
    for start, piece in (reader.feed(content[a:b]) for a, b in itertools.pairwise(cuts)):
        values[start : start + len(piece)] = piece
    reader.finish()
    return bytes(values)


@given(st.lists(st.integers(0, 150), max_size=6), st.integers(0, 160), st.integers(0, 20), st.binary(max_size=20))
def test_a_segment_is_read_exactly_or_refused_however_it_is_cut_or_damaged(cuts, start, removed, inserted):
    parcel = Parcel(values := torch.arange(20.0), 1024)
    content = b"".join(parcel.pieces(0))
    assert read_in_pieces(content, cuts, parcel.checksum_of(0)) == values.numpy().tobytes()
    for damaged in (content[:start] + inserted + content[start + removed :], inserted):
        with suppress(Refusal):
            assert read_in_pieces(damaged, cuts, parcel.checksum_of(0)) == values.numpy().tobytes()

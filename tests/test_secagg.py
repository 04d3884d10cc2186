import itertools
import math
import secrets
import tracemalloc

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from feddl_torch.errors import ProtocolError, SettingError
from feddl_torch.secagg import Phase, SecureAggregation, SumClient, SumServer, SumTerms, messages, secure_sum, shamir
from feddl_torch.secagg.masks import apply_masks
from feddl_torch.secagg.messages import Address, address_of, pack_all, unpack_all
from feddl_torch.secagg.server import harary_graph

PHASES = [Phase.KEYS, Phase.SHARES, Phase.INPUT, Phase.UNMASK]
DTYPES = [np.int32, np.int64]
# Keys come from the operating system, so a statistical test must all but never fail by chance.
FALSE_ALARM = 1e-9
# A complete graph, in which one client may drop out.
FIVE = SumTerms(cohort=5, min_survivors=4, colluders=2, degree=4, threshold=3)
RING = SumTerms(cohort=8, min_survivors=4, colluders=0, degree=4, threshold=3)

every_phase = pytest.mark.parametrize("phase", PHASES, ids=lambda phase: phase.name)
both_ways = pytest.mark.parametrize("to_server", [False, True], ids=["to_client", "to_server"])


class Round:
    """A server and its clients. `dropouts` gives the phase in which a client falls silent."""

    def __init__(self, terms=FIVE, dropouts=(), dtype=np.int32, length=3, ids=None):
        ids = range(terms.cohort) if ids is None else ids
        limits, rng = np.iinfo(dtype), np.random.default_rng(0)
        self.vectors = {client: rng.integers(limits.min, limits.max, length, dtype) for client in ids}
        self.clients = {client: SumClient(client, terms, length, dtype) for client in ids}
        self.server, self.dropouts = SumServer(ids, terms, length, dtype), dict(dropouts)
        self.outgoing = self.server.invitations()
        self.asked, self.replies = {}, {}

    def reply(self, client, message):
        phase = self.clients[client].phase
        self.replies[phase, client] = self.clients[client].respond(message, self.vectors[client])
        self.asked[phase, client] = message
        return self.replies[phase, client]

    def exchange(self, outgoing):
        for client, message in outgoing.items():
            if self.server.phase < self.dropouts.get(client, Phase.OVER):
                yield client, self.reply(client, message)

    def until(self, phase):
        while self.server.phase < phase:
            for client, reply in self.exchange(self.outgoing):
                self.server.receive(client, reply)
            self.outgoing = self.server.advance()
        return self

    def run(self):
        return secure_sum(self.server, self.exchange)

    def assert_exact(self):
        survivors = {client for client in self.clients if self.dropouts.get(client, Phase.OVER) > Phase.INPUT}
        plain = np.array([self.vectors[client] for client in survivors])
        assert self.server.survivors == survivors
        assert self.server.total.dtype == plain.dtype
        assert self.server.total.tolist() == plain.sum(0, dtype=plain.dtype).tolist()

    def sealed(self, body, to_server=False):
        """A message to or from client 0 with any body, whose tag is right."""
        address = Address(self.server.phase, to_server, self.server._round_id, 0)
        return address.seal(self.server._channels[0], body)


class Interception:
    """A round that is held just before client 0's message of one phase, or its reply, arrives."""

    def __init__(self, phase, to_server):
        self.round, self.to_server = Round().until(phase), to_server
        message = self.round.outgoing.pop(0)
        self.genuine = self.round.reply(0, message) if to_server else message

    def deliver(self, message):
        return self.round.server.receive(0, message) if self.to_server else self.round.reply(0, message)

    def assert_refused(self, message, text):
        receiver = self.round.server if self.to_server else self.round.clients[0]
        before = repr(vars(receiver))
        with pytest.raises(ProtocolError, match=text):
            self.deliver(message)
        assert repr(vars(receiver)) == before

    def release(self):
        reply = self.deliver(self.genuine)
        if not self.to_server:
            self.round.server.receive(0, reply)

    def assert_finishes(self):
        self.release()
        self.round.until(Phase.OVER).assert_exact()


def body_of(message):
    return address_of(message).unchecked_body(message)


def unmask_request(fates, survivors=5):
    return survivors.to_bytes(8, "little") + pack_all(messages.FATE, fates)


@st.composite
def cohort_terms(draw, largest=16):
    shares = st.sampled_from([0, 0.1, 1 / 3, 0.45])
    return SecureAggregation(max_dropout=draw(shares), max_colluding=draw(shares)).terms(draw(st.integers(2, largest)))


def some_dropouts(data, ids, count, phases):
    return {client: data.draw(st.sampled_from(phases)) for client in data.draw(st.permutations(ids))[:count]}


@given(cohort_terms(), st.sampled_from(DTYPES), st.integers(1, 9), st.data())
def test_the_sum_is_exactly_the_survivors_wrapping_sum(terms, dtype, length, data):
    ids = data.draw(st.lists(st.integers(0, 2**64 - 1), min_size=terms.cohort, max_size=terms.cohort, unique=True))
    allowed = terms.cohort - terms.min_survivors
    dropouts = some_dropouts(data, ids, allowed - data.draw(st.integers(0, allowed)), PHASES)
    round_ = Round(terms, dropouts, dtype, length, ids)
    assert round_.run() is round_.server.total
    round_.assert_exact()


def test_a_complete_graph_survives_every_allowed_pattern_of_dropouts():
    terms = SecureAggregation(max_dropout=0.4, max_colluding=0.2).terms(5)
    assert (terms.degree, terms.min_survivors) == (4, 3)
    for leavers in itertools.combinations(range(5), 2):
        for phases in itertools.product(PHASES, repeat=2):
            Round(terms, zip(leavers, phases, strict=True)).until(Phase.OVER).assert_exact()


@pytest.mark.parametrize("dtype", DTYPES)
def test_long_vectors_sum_exactly_on_a_sparse_graph(dtype):
    terms = SecureAggregation().terms(30)
    assert terms.degree < 15
    dropouts = {client: PHASES[client % 4] for client in range(10)}
    Round(terms, dropouts, dtype, length=70_001).until(Phase.OVER).assert_exact()


def test_numpy_integers_serve_as_client_ids():
    round_ = Round(dropouts={1: Phase.INPUT}, ids=np.arange(5))
    secure_sum(round_.server, lambda outgoing: ((np.int64(key), reply) for key, reply in round_.exchange(outgoing)))
    round_.assert_exact()


@given(cohort_terms(largest=10), st.data())
def test_below_the_minimum_the_round_aborts_and_no_share_is_revealed(terms, data):
    count = data.draw(st.integers(terms.cohort - terms.min_survivors + 1, terms.cohort))
    round_ = Round(terms, some_dropouts(data, range(terms.cohort), count, PHASES[:3]))
    assert round_.run() is None
    assert (round_.server.phase, round_.server.survivors) == (Phase.OVER, set())
    assert all(phase != Phase.UNMASK for phase, _ in round_.asked)


def test_the_minimum_holds_even_where_enough_shares_remain():
    round_ = Round(FIVE._replace(threshold=1), {0: Phase.INPUT, 1: Phase.INPUT}).until(Phase.UNMASK)
    assert (round_.server.phase, round_.outgoing) == (Phase.OVER, {})


@every_phase
def test_the_round_aborts_if_one_client_loses_too_many_neighbours(phase):
    round_ = Round(RING)
    round_.dropouts = dict.fromkeys(round_.server._awaited[0][:2], phase)
    assert round_.run() is None
    assert any(asked == Phase.UNMASK for asked, _ in round_.asked) == (phase == Phase.UNMASK)


def test_nothing_is_unmasked_twice():
    round_ = Round().until(Phase.OVER)
    assert round_.server.advance() == {}
    assert secure_sum(round_.server, round_.exchange) is round_.server.total
    round_.assert_exact()


def test_a_vector_that_comes_late_stays_out_of_the_sum():
    round_ = Round(dropouts={0: Phase.INPUT}).until(Phase.INPUT)
    late = round_.reply(0, round_.outgoing[0])
    with pytest.raises(ProtocolError, match="late"):
        round_.until(Phase.UNMASK).server.receive(0, late)
    round_.until(Phase.OVER).assert_exact()


def test_the_server_gets_shares_of_only_one_secret_of_each_client():
    round_ = Round(dropouts={0: Phase.INPUT}).until(Phase.OVER)
    revealed = {
        holder: dict(unpack_all(messages.REVEALED_SHARE, body_of(round_.replies[Phase.UNMASK, holder])))
        for holder in range(1, 5)
    }
    for owner, client in round_.clients.items():
        secret = shamir.combine({holder: shares[owner] for holder, shares in revealed.items() if holder != owner})
        assert secret == (client._mask_key.private_bytes_raw() if owner == 0 else client._own_mask)
        relayed = round_.replies[Phase.SHARES, owner]
        assert not any(shares[owner] in relayed for holder, shares in revealed.items() if holder != owner)


ALL_ALIVE = [(other, True) for other in range(1, 5)]


@pytest.mark.parametrize(
    ("request_", "text"),
    [
        (unmask_request([*ALL_ALIVE, (1, False)]), "both shares"),
        (unmask_request(ALL_ALIVE, survivors=3), "only 3 clients"),
        (unmask_request([(1, True), (2, True), (3, False), (4, False)]), "2 neighbours; it needs 3"),
        (unmask_request([*ALL_ALIVE, (0, True)]), "other clients"),
        (unmask_request(ALL_ALIVE[1:]), "other clients"),
    ],
    ids=["both", "few_survivors", "few_neighbours", "itself", "some"],
)
def test_a_client_refuses_a_request_that_could_expose_someone(request_, text):
    held = Interception(Phase.UNMASK, to_server=False)
    held.assert_refused(held.round.sealed(request_), text)
    held.assert_finishes()


@pytest.mark.parametrize("phase", [Phase.UNMASK, Phase.OVER], ids=lambda phase: phase.name)
def test_a_client_refuses_a_second_request_for_the_other_share(phase):
    held = Interception(Phase.UNMASK, to_server=False)
    held.release()
    address = address_of(held.genuine)._replace(phase=phase)
    second = address.seal(held.round.server._channels[0], unmask_request([(1, False), *ALL_ALIVE[1:]], survivors=4))
    held.assert_refused(second, "phase OVER|altered")


@pytest.mark.parametrize(("phase", "form"), [(Phase.SHARES, messages.NEIGHBOUR), (Phase.INPUT, messages.SEALED_SHARES)])
def test_a_client_refuses_to_go_on_with_too_few_neighbours(phase, form):
    held = Interception(phase, to_server=False)
    two = bytes(body_of(held.genuine)[: 2 * form.size])
    for body in (two, two + two):
        held.assert_refused(held.round.sealed(body), "2 neighbours; it needs 3")
    held.assert_finishes()


def test_a_client_refuses_neighbours_that_the_graph_cannot_have():
    held = Interception(Phase.SHARES, to_server=False)
    first, *rest = unpack_all(messages.NEIGHBOUR, body_of(held.genuine))
    for records, text in [
        ([(0, *first[1:]), *rest], "graph"),
        ([first, (9, *first[1:]), *rest], "graph"),
        ([(first[0], bytes(32), first[2]), *rest], "public key"),
    ]:
        held.assert_refused(held.round.sealed(pack_all(messages.NEIGHBOUR, records)), text)
    held.assert_finishes()


def test_the_server_cannot_alter_or_reflect_the_shares_that_it_relays():
    held = Interception(Phase.INPUT, to_server=False)
    (sender, sealed), *rest = unpack_all(messages.SEALED_SHARES, body_of(held.genuine))
    own = dict(unpack_all(messages.SEALED_SHARES, body_of(held.round.replies[Phase.SHARES, 0])[32:]))
    for record in [(sender, sealed[::-1]), (sender, own[sender]), (sender, rest[0][1]), (9, sealed)]:
        held.assert_refused(held.round.sealed(pack_all(messages.SEALED_SHARES, [record, *rest])), "altered")
    held.assert_finishes()


@pytest.mark.parametrize("dropouts", [{}, {1: Phase.INPUT}], ids=["self_mask", "pairwise_masks"])
def test_a_false_share_gives_an_error_and_not_a_wrong_sum(dropouts):
    round_ = Round(dropouts=dropouts).until(Phase.UNMASK)
    shares = dict(unpack_all(messages.REVEALED_SHARE, body_of(round_.reply(0, round_.outgoing.pop(0)))))
    shares[1] = secrets.token_bytes(shamir.SHARE_BYTES)
    round_.server.receive(0, round_.sealed(pack_all(messages.REVEALED_SHARE, shares.items()), to_server=True))
    with pytest.raises(ProtocolError, match="client 1's secret"):
        round_.until(Phase.OVER)
    assert round_.server.total is None


@pytest.mark.parametrize(
    "theirs", [(FIVE._replace(threshold=1), 3, np.int32), (FIVE, 4, np.int32), (FIVE, 3, np.int64)]
)
def test_a_client_refuses_other_terms_than_its_own(theirs):
    held = Interception(Phase.KEYS, to_server=False)
    held.assert_refused(SumServer(range(5), *theirs).invitations()[0], "terms differ")
    held.assert_finishes()


@every_phase
@both_ways
def test_a_change_to_any_byte_is_refused(phase, to_server):
    held = Interception(phase, to_server)
    for position, flip in itertools.product(range(len(held.genuine)), (1, 128)):
        changed = bytearray(held.genuine)
        changed[position] ^= flip
        held.assert_refused(bytes(changed), "altered|replay")
    held.assert_finishes()


@every_phase
@both_ways
def test_a_truncated_or_lengthened_message_is_refused(phase, to_server):
    held = Interception(phase, to_server)
    for length in range(len(held.genuine)):
        held.assert_refused(held.genuine[:length], "truncated")
    held.assert_refused(held.genuine + b"\0", "altered")
    held.assert_finishes()


@every_phase
@both_ways
def test_a_message_of_another_round_is_refused(phase, to_server):
    held, old = Interception(phase, to_server), Interception(phase, to_server).genuine
    if phase == Phase.KEYS and not to_server:
        # A new client knows no round yet. It answers with public keys alone, and the server refuses them.
        with pytest.raises(ProtocolError, match="another round"):
            held.round.server.receive(0, SumClient(0, FIVE, 3, np.int32).respond(old))
    else:
        held.assert_refused(old, "another round")
        header = len(held.genuine) - len(body_of(held.genuine)) - 16
        held.assert_refused(held.genuine[:header] + old[header:], "altered")
    held.assert_finishes()


@every_phase
@both_ways
def test_a_message_of_another_phase_client_or_direction_is_refused(phase, to_server):
    held = Interception(phase, to_server)
    round_ = held.round
    round_.server.receive(1, round_.reply(1, round_.outgoing.pop(1)))
    for message in {*round_.asked.values(), *round_.replies.values()} - {held.genuine}:
        held.assert_refused(message, "someone else" if address_of(message).phase == phase else "came in phase")
    held.assert_finishes()


@every_phase
@both_ways
def test_a_message_is_taken_only_once(phase, to_server):
    held = Interception(phase, to_server)
    held.release()
    held.assert_refused(held.genuine, "replay")
    held.round.until(Phase.OVER)
    held.assert_refused(held.genuine, "replay")
    held.round.assert_exact()


@every_phase
@both_ways
@settings(max_examples=8)
@given(st.lists(st.binary(max_size=200), min_size=5, max_size=5))
def test_arbitrary_bytes_give_only_a_protocol_error(phase, to_server, junk):
    held = Interception(phase, to_server)
    for message in junk:
        held.assert_refused(message, "message")
        held.assert_refused(held.genuine[:6] + message, "message")
        # Under a right tag the junk reaches the parser of the body.
        if phase != Phase.KEYS and len(message) != len(body_of(held.genuine)):
            held.assert_refused(held.round.sealed(message, to_server), "client|body")
        elif phase == Phase.KEYS:
            held.assert_refused(address_of(held.genuine).seal(messages.INVITATION_KEY, message), "client|body|key")
    held.assert_finishes()


@pytest.mark.parametrize("vector", [None, np.zeros(4, np.int32), np.zeros(3, np.int64), np.zeros(3, np.float32)])
def test_a_client_refuses_the_wrong_vector_and_can_try_again(vector):
    round_ = Round().until(Phase.INPUT)
    with pytest.raises(SettingError, match="3 values of int32"):
        round_.clients[0].respond(round_.outgoing[0], vector)
    round_.until(Phase.OVER).assert_exact()


@pytest.mark.parametrize(
    ("client", "dtype", "text"),
    [(0, np.float32, "int32 or int64"), (0, ">i4", "int32 or int64"), (-1, np.int32, "id"), (2**64, np.int32, "id")],
)
def test_both_sides_refuse_types_and_ids_that_cannot_work(client, dtype, text):
    with pytest.raises(SettingError, match=text):
        SumClient(client, FIVE, 3, dtype)
    with pytest.raises(SettingError, match=text):
        SumServer([client, 1, 2, 3, 4], FIVE, 3, dtype)


@pytest.mark.parametrize("cohort", [[0, 1, 2, 3], [0, 1, 2, 3, 3]])
def test_the_server_takes_the_cohort_of_its_terms(cohort):
    with pytest.raises(SettingError, match="5 different clients"):
        SumServer(cohort, FIVE, 3, np.int32)


def looks_uniform(vector):
    """Each byte of a value is tested apart, and so is the step from one value to the next."""
    columns = [column for values in (vector, np.diff(vector)) for column in values[:, None].view(np.uint8).T]
    return all(stats.chisquare(np.bincount(column, minlength=256)).pvalue > FALSE_ALARM for column in columns)


def seen_of_client_zero(dtype, dropouts=()):
    round_ = Round(dropouts=dropouts, dtype=dtype, length=70_001)
    round_.vectors[0][:] = 7
    round_.until(Phase.OVER).assert_exact()
    return round_, np.frombuffer(body_of(round_.replies[Phase.INPUT, 0]), dtype).copy()


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_the_server_sees_of_a_client_is_uniform_even_without_the_self_mask(dtype):
    round_, seen = seen_of_client_zero(dtype, {1: Phase.INPUT})
    assert looks_uniform(seen)
    apply_masks(seen, [(shamir.combine(round_.server._revealed[0]), False)])
    assert looks_uniform(seen)


def test_no_mask_is_used_in_two_rounds():
    seen = []
    for round_, vector in (seen_of_client_zero(np.int32) for _ in range(2)):
        own = np.zeros_like(vector)
        apply_masks(own, [(round_.clients[0]._own_mask, True)])
        seen.append((own, vector - own))
    assert all(looks_uniform(first - second) for first, second in zip(*seen, strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 2**15, 100_003])
def test_a_mask_is_one_unbroken_aes_256_counter_stream(dtype, length):
    keys, vector = [bytes(range(32)), bytes(range(1, 33))], np.arange(length, dtype=dtype)
    ciphers = [Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor() for key in keys]
    added, taken = (np.frombuffer(cipher.update(bytes(vector.nbytes)), dtype) for cipher in ciphers)
    expected = vector + added - taken
    apply_masks(vector, zip(keys, [True, False], strict=True))
    assert np.array_equal(vector, expected)


def test_memory_does_not_grow_with_the_number_of_masks():
    vector, masks = np.zeros(2**15, np.int32), [(bytes(32), True)] * 200
    tracemalloc.start()
    apply_masks(vector, masks)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * vector.nbytes


@given(
    st.binary(min_size=32, max_size=32) | st.just(b"\xff" * 32),
    st.lists(st.integers(0, 2**64 - 1), min_size=1, max_size=12, unique=True),
    st.data(),
)
def test_any_threshold_of_shares_give_the_secret_and_fewer_do_not(secret, holders, data):
    threshold = data.draw(st.integers(1, len(holders)))
    shares, order = shamir.split(secret, holders, threshold), data.draw(st.permutations(holders))
    for count in range(1, len(holders) + 1):
        assert (shamir.combine({holder: shares[holder] for holder in order[:count]}) == secret) == (count >= threshold)


def test_too_few_shares_of_a_fixed_secret_look_uniform():
    splits = [shamir.split(bytes(32), [0, 1], 3) for _ in range(1000)]
    for values in ([split[0][:32] for split in splits], [shamir.combine(split) for split in splits]):
        assert looks_uniform(np.frombuffer(b"".join(values), np.int32))


def failure_chances(terms, degree, threshold):
    """Of a needless abort, and of a client's exposure or a split of the graph."""
    cohort, dropouts = terms.cohort, terms.cohort - terms.min_survivors
    abort = cohort * stats.hypergeom.sf(degree - threshold, cohort - 1, dropouts, degree)
    exposed = cohort * stats.hypergeom.sf(threshold - 1, cohort - 1, terms.colluders, degree)
    split = cohort**2 / 2 * stats.hypergeom.pmf(degree, cohort, dropouts + terms.colluders, degree)
    return abort, exposed + split


@pytest.mark.parametrize("cohort", [20, 57, 100, 1000, 10_000])
@pytest.mark.parametrize(("dropout", "colluding"), [(0.33, 0.05), (0.1, 0.2), (0.5, 0), (0, 0.3)])
def test_the_degree_is_the_least_that_meets_both_bounds(cohort, dropout, colluding):
    terms = SecureAggregation(max_dropout=dropout, max_colluding=colluding).terms(cohort)
    abort, exposure = failure_chances(terms, terms.degree, terms.threshold)
    assert abort <= 2**-20
    assert exposure <= 2**-40
    assert failure_chances(terms, terms.degree, terms.threshold + 1)[0] > 2**-20
    abort, exposure = failure_chances(terms, terms.degree - 2, np.arange(1, terms.degree))
    assert np.all((abort > 2**-20) | (exposure > 2**-40))


@pytest.mark.parametrize(("cohort", "expected"), [(100, (28, 7)), (1000, (72, 24)), (10_000, (86, 29))])
def test_known_degrees_and_thresholds(cohort, expected):
    terms = SecureAggregation(max_dropout=0.33).terms(cohort)
    assert (terms.degree, terms.threshold) == expected


def test_the_degree_grows_with_the_logarithm_of_the_cohort():
    steps = np.diff([SecureAggregation().terms(10**power).degree for power in range(4, 10)])
    assert np.all((steps >= 4) & (steps <= 12))


def test_small_cohorts_keep_two_honest_survivors_and_a_threshold_above_the_colluders():
    complete = 0
    for cohort, dropout, colluding in itertools.product(range(2, 25), range(10), range(10)):
        if dropout + colluding < 10:
            terms = SecureAggregation(max_dropout=dropout / 10, max_colluding=colluding / 10).terms(cohort)
            assert terms.colluders == min(math.ceil(colluding * cohort / 10), cohort - 2)
            assert terms.min_survivors == max(cohort - dropout * cohort // 10, terms.colluders + 2)
            if terms.degree == cohort - 1:
                complete += 1
                assert terms.colluders < terms.threshold < terms.min_survivors
    assert complete > 100


@pytest.mark.parametrize(
    ("cohort", "options", "text"),
    [
        (1, {}, "at least 2"),
        (10, {"max_dropout": 0.5, "max_colluding": 0.5}, "less than 1"),
        (10, {"max_dropout": -0.1}, "max_dropout"),
        (10**6, {"max_dropout": 0.5, "max_colluding": 0.499}, "1,024 neighbours; lower max_dropout"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(cohort, options, text):
    with pytest.raises(SettingError, match=text):
        SecureAggregation(**options).terms(cohort)


@given(cohort_terms(largest=200))
def test_the_graph_is_regular_and_neighbours_are_mutual(terms):
    graph = harary_graph(range(terms.cohort), terms.degree)
    for client, others in graph.items():
        assert len(set(others) - {client}) == len(others) == terms.degree
        assert all(client in graph[other] for other in others)


def test_each_round_draws_a_new_graph():
    assert harary_graph(range(100), 4) != harary_graph(range(100), 4)

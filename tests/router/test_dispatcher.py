import pytest

from router.dispatcher import Dispatcher, Job
from router.roster import Member, PairingError, Roster
from router.settings import Pairing, RouterSettings
from router.watch import Watch
from transceiver.messages import Fingerprint
from workers.protocol import Finish, Peer, Report, Retry, Role, Sampling, Status, Token, WorkerInfo
from workers.settings import WorkerSettings


def member(role, number, dtype="float32"):
    name = f"{role}-{number}"
    fingerprint = Fingerprint(1, dtype, 8, "", ())
    return Member(name, role, WorkerInfo(Peer(name, name, 1000), fingerprint, (), WorkerSettings()))


def cluster(count=2, **settings):
    roster = Roster(RouterSettings(**{"max_local_prefill_tokens": 0} | settings))
    for role in Role:
        for number in range(count):
            roster.members[f"{role}-{number}"] = member(role, number)
    return Dispatcher(roster)


def submit(dispatcher, length=5, n=1):
    received = []
    dispatcher.submit(Job([1] * length, Sampling(9), n, received.append), range(n))
    return dispatcher.posts[-1], received


def report(dispatcher, *tokens, retries=()):
    dispatcher.receive(Report("generation-0", Status(), list(tokens), list(retries)))


@pytest.mark.parametrize(
    ("pairing", "expected"), [(Pairing.ROUND_ROBIN, "0101"), (Pairing.LOAD_BALANCING, "0111")]
)
def test_pairing(pairing, expected):
    dispatcher = cluster(context_pairing=pairing, generation_pairing=pairing)
    posts = [submit(dispatcher, length, n)[0] for length, n in [(500, 8), (5, 1), (5, 1), (5, 1)]]
    assert "".join(post.peer.address[-1] for post in posts) == expected
    assert "".join(post.message.context.address[-1] for post in posts) == expected


def test_a_prompt_within_the_local_limit_is_not_split():
    dispatcher = cluster(max_local_prefill_tokens=10)
    assert [submit(dispatcher, n)[0].message.context is None for n in (10, 11)] == [True, False]


def test_only_the_next_position_of_the_current_attempt_is_accepted():
    dispatcher = cluster()
    post, received = submit(dispatcher)
    old = post.message.request.id
    report(dispatcher, Token(old, 0, 1, 66), Token(old, 0, 0, 10), Token(old, 0, 0, 66))
    report(dispatcher, retries=[Retry(old, (0,))])
    again = dispatcher.posts[-1].message.request
    assert again.tokens == [1] * 5 + [10]
    report(dispatcher, Token(old, 0, 1, 66), Token(again.id, 0, 1, 11, Finish.STOP))
    assert [token.token for token in received] == [10, 11]
    assert not any(m.streams or m.unread_tokens for m in dispatcher.roster.members.values())


def test_a_request_that_outlives_three_workers_fails():
    dispatcher = cluster(count=4)
    _, received = submit(dispatcher, n=2)
    for _ in range(3):
        assert not received
        writer = dispatcher.roster.members[dispatcher.posts[-1].peer.incarnation]
        writer.dead = True
        dispatcher.evacuate(writer)
    assert [error.status for error in received] == [503]


def test_a_request_is_not_moved_through_workers_that_fall_silent_together():
    dispatcher = cluster(count=0)
    watch, members = Watch(dispatcher), [member(Role.GENERATION, n) for n in range(5)]
    for each in members:
        watch.join(each)
    _, received = submit(dispatcher)
    while members[0].answers:
        watch.receive(Report("generation-4", Status(), [], [], pong=True))
        watch.tick()
    assert not received and members[4].streams == 1


def test_workers_that_differ_are_refused_by_field():
    with pytest.raises(PairingError, match=r"generation-5 .* dtype differs \(float32, bf"):
        cluster().roster.check([member(Role.GENERATION, 5, "bfloat16")])

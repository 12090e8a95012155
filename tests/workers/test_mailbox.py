import contextlib

from msgspec.structs import astuple

from workers.mailbox import Mailbox
from workers.sockets import Sockets
from workers.steps import Forward, Sample, Sampled, encode_for_rank, ints, pending_token


def fields(message):
    return [(f.dtype, f.tolist()) if hasattr(f, "dtype") else f for f in astuple(message)]


def test_a_step_reaches_another_rank_as_the_arrays_that_it_left_as():
    sent = [
        Forward.of([3, 0], [2**31 - 9, 0], [1, 2], [pending_token(1), 7, 8], drafts={1: [8]}),
        Sample.of([], [], []),
        Sampled(ints([5, -1]), {}, []),
    ]
    with contextlib.closing(Sockets("127.0.0.1")) as sockets:
        mailbox = Mailbox(sockets)
        for message in sent:
            sockets.send(sockets.address, encode_for_rank(message))
        received = []
        while len(received) < len(sent):
            received += mailbox.wait()
    assert list(map(fields, received)) == list(map(fields, sent))

from workers.engine.outbox import Outbox
from workers.protocol import Finish, Logprobs, Report, StreamTokens, Token, decode_report, encode


def test_a_router_reads_the_tokens_of_several_steps_in_one_turn_in_their_order():
    name = "request/router.0"
    logprobs = Logprobs(-1.0, [])
    first = Token(name, 0, 0, 10)
    drafted = Token(name, 0, 2, 12)
    last = Token(name, 0, 5, 15, Finish.STOP)
    outbox = Outbox()
    outbox.send([first])
    outbox.send_stream_tokens({"router": StreamTokens([name], [0], [1], [11], [])})
    outbox.send([drafted])
    outbox.send_stream_tokens({"router": StreamTokens([name], [0], [3], [13], [])})
    outbox.send_stream_tokens({"router": StreamTokens([name], [0], [4], [14], [logprobs])})
    outbox.send([last])

    news = outbox.news["router"]
    report = Report("worker", None, news.single_tokens, [], stream_tokens=news.stream_tokens)
    tokens = decode_report(encode(report)).tokens
    assert [(each.position, each.token) for each in tokens] == [(n, 10 + n) for n in range(6)]
    assert [each.logprobs for each in tokens] == [None] * 4 + [logprobs, None]

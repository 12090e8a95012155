import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from router.text.detokenizer import Detokenizer
from router.text.stop_strings import StopStrings
from router.text.tokenizer import Tokenizer
from tests.checkpoints import EOS, VOCABULARY, tiny


@functools.cache
def byte_level():
    return Tokenizer(tiny("llama"))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Spells a space as part of the next word, drops it at the start, and falls back on bytes."""
    pieces = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = tokenizers.decoders
    core.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    folder = tmp_path_factory.mktemp("sentencepiece")
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>").save_pretrained(
        folder
    )
    return Tokenizer(folder)


def streamed(tokenizer, before, tokens):
    detokenizer = Detokenizer(tokenizer, before, skip_special=True)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.rest()


@given(st.lists(st.integers(0, VOCABULARY - 1), max_size=30))
def test_any_tokens_stream_into_the_text_that_they_decode_to(tokens):
    assert streamed(byte_level(), [], tokens) == byte_level().decode(tokens, True)


@given(st.lists(st.sampled_from([0x80, 0x9F, 0xC3, 0xE6, 0xF0, None]), min_size=60))
def test_a_long_run_of_stray_bytes_and_special_tokens_is_not_held_back(bytes_):
    tokenizer = byte_level()
    spelled = {tokenizer.token_bytes(token): token for token in range(VOCABULARY)}
    tokens = [EOS if byte is None else spelled[bytes([byte])] for byte in bytes_]
    detokenizer = Detokenizer(tokenizer, [], skip_special=True)
    text = "".join(map(detokenizer.add, tokens))
    assert text + detokenizer.rest() == tokenizer.decode(tokens, True)
    assert len(detokenizer._pending) <= 16


def test_why_the_librarys_incremental_detokenizer_is_not_used():
    """It holds a run of stray bytes without bound, and decodes all of it again at each step."""
    tokenizer, theirs = byte_level(), tokenizers.decoders.DecodeStream()
    stray, ours = tokenizer.vocabulary.tokens.index(b"\x80"), Detokenizer(tokenizer, [], True)
    assert not any(theirs.step(tokenizer._fast, stray) for _ in range(200))
    assert len("".join(ours.add(stray) for _ in range(200))) > 180


def test_other_threads_run_while_a_long_text_is_tokenized():
    tokenizer, usual_s = byte_level(), sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now a thread keeps the interpreter until it lets go.
    try:
        with ThreadPoolExecutor() as pool:
            assert not pool.submit(tokenizer.encode, "word " * 200_000, False).done()
    finally:
        sys.setswitchinterval(usual_s)


@given(st.text("ab é😀日", min_size=1), st.text("ab é😀日"))
def test_a_completion_continues_its_prompt_exactly(sentencepiece, start, rest):
    for tokenizer in (byte_level(), sentencepiece):
        before = tokenizer.encode("b" + start, False).tokens
        whole = tokenizer.encode("b" + start + rest, False).tokens
        if whole[: len(before)] == before:
            assert streamed(tokenizer, before, whole[len(before) :]) == rest
        assert b"".join(map(tokenizer.token_bytes, whole)).decode().lstrip() == "b" + start + rest


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    st.booleans(),
)
def test_text_stops_at_the_same_place_however_it_is_cut(pieces, stops, include):
    watcher, sent, text = StopStrings(stops, include), "", "".join(pieces)
    for piece in pieces:
        if not watcher.found:
            sent += watcher.add(piece, armed=True)
    hits = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert bool(watcher.found) == bool(hits)
    assert sent + watcher.held == (text[: min(hits)[not include]] if hits else text)

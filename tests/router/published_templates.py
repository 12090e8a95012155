"""Families' real chat templates, from the `trl` package, and conversations to try them with."""

import functools
import itertools
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from router.conversation import ChatTurn, Conversation, Tool, ToolCall
from router.settings import TextSettings
from router.text import tokenizer_files
from router.text.chat_template import ChatTemplate
from tests.checkpoints import save_tokenizer

TRL = "trl==1.21.0"
TEXT = re.compile(r"Said\d+\.")

_PARAMETERS = {"type": "object", "properties": {"where": {"type": "string", "description": "."}}}
_FUNCTION = {"name": "dig", "description": "Digs.", "parameters": _PARAMETERS}
DIG = Tool(
    name="dig",
    parameters=_PARAMETERS,
    strict=False,
    listing={"type": "function", "function": _FUNCTION},
)


@functools.cache
def folder():
    """Only the templates are kept. A wheel is just unpacked, so none of the package's code runs."""
    kept = Path.home() / ".cache" / "disagg" / TRL.replace("==", "-")
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as target:
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--only-binary=:all:", "--target", target, TRL], check=True)
            try:
                Path(target, "trl", "chat_templates").rename(kept)
            except OSError:
                if not kept.exists():  # Another process of the tests may have been quicker.
                    raise
    return kept


def source(name):
    return (folder() / f"{name}.jinja").read_text()


def template_of(text):
    with tempfile.TemporaryDirectory() as files:
        save_tokenizer(files, text)
        return ChatTemplate(tokenizer_files.load(Path(files), None), TextSettings())


@functools.cache
def template(name):
    return template_of(source(name))


def prompt(chat_template, turns, tools=(DIG,), **options):
    conversation = Conversation(turns=turns, field="messages", tools=tools, **options)
    return chat_template.controls.unguard(chat_template.render(conversation))


def turns_of(words):
    """A turn for each word, with texts that match `TEXT` and are all different.

    Beside the roles there are `result`, `empty`, and words for turns that call: `call`, `calls`,
    `text+call`, `text+calls` and `cut_call`. The assistant thinks before it calls or answers.
    """
    texts = (f"Said{number}." for number in itertools.count())
    open_calls = []
    turns = []
    for at, word in enumerate(words.split()):
        if word in ("system", "user"):
            turns.append(ChatTurn(role=word, content=next(texts)))
        elif word == "result":
            call_id = open_calls.pop(0) if open_calls else "unknown"
            turns.append(ChatTurn(role="tool", content=next(texts), tool_call_id=call_id))
        elif word == "empty":
            turns.append(ChatTurn(role="assistant", content=""))
        else:
            content = next(texts) if word.startswith(("assistant", "text")) else ""
            calls = []
            for number in range(word.count("call") + word.endswith("calls")):
                arguments = next(texts) if word == "cut_call" else {"where": next(texts)}
                calls.append(ToolCall(id=f"call_{at}_{number}", name="dig", arguments=arguments))
            open_calls = [call.id for call in calls]
            turns.append(
                ChatTurn(role="assistant", content=content, tool_calls=calls, reasoning="Hm, so.")
            )
    return turns


def random_words(seed):
    """Any turns in any order, but the last is not the assistant's."""
    rng = random.Random(seed)
    asking = ["system", "user", "user", "result"]
    answering = ["assistant", "assistant", "empty", "call", "text+call", "calls", "cut_call"]
    answered = ["call result", "text+calls result result", "calls result", "cut_call result"]
    words = rng.choices(asking * 2 + answering + answered, k=rng.randrange(8))
    return " ".join([*words, rng.choice(asking)])


def lost_texts(chat_template, words, tools):
    turns = turns_of(words)
    written = prompt(chat_template, turns, tools)
    return [text for text in TEXT.findall(repr(turns)) if text not in written]


# How each agent's conversation begins, and what is added before each later request, in turn.
AGENTS = {
    "Claude Code": (
        "system user system",
        ["text+call result system", "calls result result", "call result user", "assistant user"],
    ),
    "Codex": (
        "system system user user",
        ["text+call result", "calls result result", "call result", "assistant system user user"],
    ),
    "chat": ("system user", ["assistant user"]),
}


def cached_share(chat_template, agent, requests=50):
    """How much of each prompt the next one begins with, over a whole conversation."""
    words, additions = AGENTS[agent]
    tools = () if agent == "chat" else (DIG,)
    last = ""
    earlier = kept = 0
    for addition in itertools.islice(itertools.cycle(additions), requests):
        written = prompt(chat_template, turns_of(words), tools)
        earlier += len(last)
        kept += _common_length(last, written)
        last = written
        words += f" {addition}"
    return kept / earlier


def _common_length(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))

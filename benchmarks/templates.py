"""Tries each chat template in a folder, by default the published ones in the package `trl`.

It has the template write calls, and parses them back, cut at every character. It looks for lost
text in random conversations, and measures how much of an agent's prompts would be cached.
"""

import argparse
import json
import re
import tempfile
from collections import Counter
from pathlib import Path

from tokenizers import Tokenizer as Core
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from router.conversation import ChatTurn, Conversation, Tool, ToolCall
from router.errors import ApiError
from router.events import ToolCallArguments, ToolCallStart
from router.request import Constraint, Schema, Thinking
from router.settings import TextSettings
from router.text.formats import FORMATS
from router.text.parser import Parser
from router.text.tokenizer import Tokenizer
from router.text.tool_habits import TemplateRefusal
from tests.router import published_templates as published
from workers.vocabulary import GrammarCompiler

TYPES = {"city": "string", "code": "string", "days": "integer", "more": "object"}
PARAMETERS = {
    "type": "object",
    "properties": {k: {"type": t, "description": "."} for k, t in TYPES.items()},
}
TOOL = {
    "type": "function",
    "function": {"name": "plan_trip", "description": ".", "parameters": PARAMETERS},
}
ARGUMENTS = {
    "city": "Zürich, {old} <town>",
    "code": "007",
    "days": 3,
    "more": {"a": [1.5, True, "b"]},
}


def read(parser: Parser, parts: list[str]) -> list[tuple[str, object]]:
    calls = []
    for number, part in enumerate(parts, 1):
        for event in parser.add(part, last=number == len(parts)):
            if isinstance(event, ToolCallStart):
                calls.append([event.name, ""])
            elif isinstance(event, ToolCallArguments):
                calls[-1][1] += event.text
    return [(name, json.loads(arguments)) for name, arguments in calls]


def check(tokenizer: Tokenizer) -> str:
    template = tokenizer.template
    asked = ChatTurn(role="user", content="Plan it.")
    call = ToolCall(id="1", name="plan_trip", arguments=ARGUMENTS)
    if template.own_format is None:
        called = ChatTurn(role="assistant", content="", tool_calls=[call])
        try:
            writes = "Zürich" in template.apply(
                [asked.for_template(), called.for_template()], [TOOL]
            )
        except TemplateRefusal:
            writes = False
        return "FAILED: not recognized" if writes else "writes no calls"
    form = template.format
    functions = {"plan_trip": PARAMETERS}
    count = 1 if form.separator is None else 2
    conversation = Conversation(
        turns=[asked, ChatTurn(role="assistant", content="", tool_calls=[call] * count)],
        field="messages",
        tools=[Tool(name="plan_trip", parameters=PARAMETERS, strict=False, listing=TOOL)],
        add_generation_prompt=False,
    )
    text = template.controls.unguard(template.render(conversation))
    text = text.rpartition("Plan it.")[2]
    # Drop the turn's own header, which a model never writes.
    starts = [
        text.find(re.split("[~^]", each.replace("NAME", "plan_trip").lstrip("~^"))[0])
        for each in filter(None, (form.opener.partition("~")[0], *form.heads))
    ]
    text = text[min(start for start in starts if start >= 0) :]
    for parts in ([text], list(text), *([text[:at], text[at:]] for at in range(len(text)))):
        if read(Parser(form, functions), parts) != [("plan_trip", ARGUMENTS)] * count:
            return f"FAILED: {parts}"
    constraint = Constraint(
        functions={"plan_trip": Schema(PARAMETERS, strict=False)},
        may_call_many=True,
        thinking=Thinking.POSSIBLE,
    )
    matcher = GrammarCompiler(tokenizer.vocabulary).compile(tokenizer.grammars.write(constraint))
    tokens, taken = tokenizer.encode(text, False).tokens, ""
    for length, token in enumerate(tokens, 1):
        if matcher.try_consume_tokens([token]) == 0:
            break
        taken = tokenizer.decode(tokens[:length], False) if matcher.is_accepting() else taken
    # What is left must be the end of the turn.
    if not re.match(r"(<|\[e~|$)(?!.*(Zürich|tool_call>))", text[len(taken) :], re.DOTALL):
        return f"FAILED: the grammar stops before {text[len(taken) :]!r}"
    return next(name for name, each in FORMATS.items() if each is form)


def first_fault(tokenizer: Tokenizer, conversations: int) -> str | None:
    for seed in range(conversations):
        words = published.random_words(seed)
        tools = [published.DIG] if seed % 3 else []
        try:
            if published.lost_texts(tokenizer.template, words, tools):
                return f"it loses text in: {words}"
        except ApiError as error:
            return f"it refuses: {words} ({error})"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--conversations", type=int, default=100, help="for each template")
    arguments = parser.parse_args()
    paths = (arguments.folder or published.folder()).glob("*.jinja")
    least_cached = dict.fromkeys(published.AGENTS, (1.0, ""))
    core = Core(models.BPE({p: n for n, p in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder, outcomes = decoders.ByteLevel(), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="</s>"
        ).save_pretrained(folder)
        # trl also has its own variants for training, which no checkpoint ships.
        for path in sorted(path for path in paths if not path.stem.endswith("_training")):
            tokenizer = Tokenizer(Path(folder), TextSettings(chat_template=path.read_text()))
            fault = first_fault(tokenizer, arguments.conversations)
            outcome = f"FAILED: {fault}" if fault else check(tokenizer)
            for agent in () if fault else published.AGENTS:
                share = published.cached_share(tokenizer.template, agent)
                least_cached[agent] = min(least_cached[agent], (share, path.stem))
            if outcome.startswith("FAILED"):
                print(path.stem, outcome)
            outcomes[outcome.partition(":")[0]] += 1
    print(dict(outcomes))
    for agent, (share, name) in least_cached.items():
        print(f"{agent}: at least {share:.1%} of the earlier turns stay as they were ({name})")


if __name__ == "__main__":
    main()

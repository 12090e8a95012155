"""Turns one choice's tokens into events: its thinking, its text, its calls, and why it ended."""

import itertools

import msgspec

from router.errors import ApiError
from router.events import Event, Finished, FinishReason, Parsed, PromptLogprobs, Sampled, Text
from router.request import Constraint, GenerationRequest, Pattern, Schema, Thinking
from router.text.detokenizer import Detokenizer, StopStrings
from router.text.parser import Parser
from router.text.preprocessor import PreparedPrompt
from router.text.tokenizer import Tokenizer
from workers.protocol import Finish, Logprobs, Token, unpack_logprobs


class OutputProcessor:
    def __init__(self, request: GenerationRequest, prepared: PreparedPrompt, tokenizer: Tokenizer):
        self.is_finished, self.reasoning_tokens = False, 0
        self.json_answer: str | None = None  # once it has ended as a whole JSON value
        self._request, self._prepared, params = request, prepared, request.params
        self._constraint = constraint = request.constraint or Constraint(None, {})
        template, self._closer = tokenizer.template, tokenizer.thinking_closer
        functions = {name: each.definition for name, each in constraint.functions.items()}
        self._parser, kept = None, frozenset[int]()
        if functions or prepared.thinking is not Thinking.OVER:
            is_verbatim = isinstance(constraint.answer, Pattern)
            self._parser = Parser(
                template.format, functions, template.thoughts, prepared.thinking, is_verbatim
            )
            kept = tokenizer.all_marks if functions else tokenizer.thinking_marks
        # A completion continues its prompt's text, and a chat message starts afresh.
        before = [] if prepared.is_chat else prepared.prompt.tokens
        self._detokenizer = Detokenizer(tokenizer, before, params.skip_special_tokens, kept)
        self._stops = StopStrings([s for s in params.stop if s], params.include_stop_str_in_output)
        self._budget, self._offset = params.thinking_token_budget, 0
        self._texts: list[str] = []  # of an answer that must be JSON
        self._pending: list[Event] = []
        has_checks = self._parser or params.stop or request.constraint
        self._is_plain = not has_checks and request.logprobs is None

    def add(self, token: Token) -> list[Event]:
        """Logprobs must go out with their text, so they wait while any text is held back."""
        if self._is_plain and token.position and not token.finish:
            offset, text = self._offset, self._detokenizer.add(token.token)
            self._offset += len(text)
            return [Sampled(token.token, None, offset), Text(text)]
        if token.position == 0:
            self._add_prompt(token.prompt_logprobs)
        finish = Finish.LENGTH if self._request.params.max_tokens == 0 else self._decode(token)
        if finish:
            self.is_finished = True
            reason = self._reason(finish, token.token)
            self._pending.append(Finished(reason, self._stops.found or None))
        elif self._request.logprobs is not None and self._is_holding():
            return []
        ready, self._pending = self._pending, []
        return ready

    def forced_tokens(self, length: int) -> list[int]:
        """Those that must follow an answer of this length: they close a thinking at its budget."""
        if self._budget is None or self.reasoning_tokens < self._budget or self.is_finished:
            return []
        has_room = length + len(self._closer) < self._prepared.sampling.max_tokens
        if not (has_room and self._parser and self._parser.is_thinking) or self._is_mid_word():
            return []
        self._budget = None
        return self._closer

    def _is_mid_word(self) -> bool:
        """Inside a character, or inside what may be the model's own closing mark."""
        return self._detokenizer.is_holding or bool(self._parser and self._parser.held)

    def _add_prompt(self, packed: bytes | None) -> None:
        prompt, request = self._prepared.prompt, self._request
        if request.echo:
            self._pending.append(Text(prompt.text))
            self._offset = len(prompt.text)
        counts = (request.logprobs if request.echo else None, request.params.prompt_logprobs)
        for count, is_echo in zip(counts, (True, False), strict=True):
            if packed is not None and count is not None:
                rows = map(
                    _fewer, unpack_logprobs(packed, len(prompt.tokens) - 1), itertools.repeat(count)
                )
                offsets = prompt.offsets or itertools.repeat(0)
                tokens = map(Sampled, prompt.tokens, itertools.chain([None], rows), offsets)
                self._pending.append(PromptLogprobs(tokens, is_echo))

    def _decode(self, token: Token) -> Finish | None:
        params, stops, parser, count = (
            self._request.params,
            self._stops,
            self._parser,
            self._request.logprobs,
        )
        logprobs = None if count is None else _fewer(token.logprobs or Logprobs(0.0, []), count)
        self._pending.append(Sampled(token.token, logprobs, self._offset))
        is_hidden = token.finish is Finish.STOP and not params.include_stop_str_in_output
        text = "" if is_hidden else self._detokenizer.add(token.token)
        if token.finish:
            text += self._detokenizer.rest()
        self._offset += len(text)
        text = stops.add(text, armed=token.position >= params.min_tokens)
        if finish := Finish.STOP if stops.found else token.finish:
            text += stops.held
        if parser:
            was_thinking = parser.is_thinking
            parsed: list[Parsed] = parser.add(text, bool(finish))
            self.reasoning_tokens += was_thinking or parser.is_thinking
        else:
            parsed = [Text(text)]
        if self._constraint.answer:
            self._texts += [event.text for event in parsed if isinstance(event, Text)]
        if self._constraint.must_call:  # Text can only be the start of a call that was cut short.
            parsed = [event for event in parsed if not isinstance(event, Text)]
        self._pending += parsed
        return finish

    def _is_holding(self) -> bool:
        parts = self._detokenizer, self._stops, self._parser
        return any(part is not None and part.is_holding for part in parts)

    def _reason(self, finish: Finish, last_token: int) -> FinishReason:
        if finish is Finish.LENGTH:
            return FinishReason.LENGTH
        if self._is_complete():
            has_called = self._parser and self._parser.calls
            return FinishReason.TOOL_CALLS if has_called else FinishReason.STOP
        is_eos = last_token in self._prepared.sampling.rules.stop_tokens
        if not is_eos or last_token in self._request.params.stop_token_ids:
            return FinishReason.STOP  # The request's own stop cut it short.
        # The grammar let the answer end, and yet it does not parse.
        field = "tools" if self._constraint.functions else self._constraint.field
        raise ApiError(f"{field}: the schema proved too complex to follow to its end.", field)

    def _is_complete(self) -> bool:
        if self._parser and self._parser.calls:
            return not self._parser.is_inside_call
        if self._constraint.must_call or not isinstance(self._constraint.answer, Schema):
            return not self._constraint.must_call
        answer = "".join(self._texts)
        try:
            msgspec.json.decode(answer, type=msgspec.Raw)
        except msgspec.DecodeError:
            return False
        except RecursionError:
            pass  # It is too deep to check, which is no fault of the grammar's.
        self.json_answer = answer
        return True


def _fewer(logprobs: Logprobs, count: int) -> Logprobs:
    """A worker reports as many alternatives for the answer as for the prompt."""
    return (
        logprobs if len(logprobs.top) <= count else Logprobs(logprobs.logprob, logprobs.top[:count])
    )

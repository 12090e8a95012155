"""Turns one choice's tokens into events: its text, its tool calls, and why it ended."""

import itertools

import msgspec

from router.errors import ApiError
from router.events import Event, Finished, FinishReason, Parsed, PromptLogprobs, Sampled, Text
from router.request import Constraint, GenerationRequest
from router.text.detokenizer import Detokenizer, StopStrings
from router.text.preprocessor import PreparedPrompt
from router.text.tokenizer import Tokenizer
from router.text.tool_calls import ToolCallParser
from workers.protocol import Finish, Token, unpack_logprobs


class OutputProcessor:
    def __init__(self, request: GenerationRequest, prepared: PreparedPrompt, tokenizer: Tokenizer):
        self.is_finished = False
        self._request, self._prepared, params = request, prepared, request.params
        self._constraint = request.constraint or Constraint(None, {})
        # A completion continues its prompt's text, and a chat message starts afresh.
        before = [] if prepared.is_chat else prepared.prompt.tokens
        self._detokenizer = Detokenizer(tokenizer, before, params.skip_special_tokens)
        self._stops = StopStrings([s for s in params.stop if s], params.include_stop_str_in_output)
        functions, form = self._constraint.functions, tokenizer.template.call_format
        self._calls = ToolCallParser(form, functions) if functions else None
        self._offset = 0
        self._texts: list[str] = []  # of an answer that must be JSON
        self._pending: list[Event] = []

    def add(self, token: Token) -> list[Event]:
        """Logprobs must go out with their text, so they wait while any text is held back."""
        if token.position == 0 and self._request.echo:
            self._echo(token.prompt_logprobs)
        finish = Finish.LENGTH if self._request.params.max_tokens == 0 else self._decode(token)
        if finish:
            self.is_finished = True
            self._pending.append(Finished(self._reason(finish, token.token)))
        elif token.logprobs and self._is_holding():
            return []
        ready, self._pending = self._pending, []
        return ready

    def _echo(self, packed: bytes | None) -> None:
        prompt = self._prepared.prompt
        self._pending.append(Text(prompt.text))
        self._offset = len(prompt.text)
        if packed is not None:
            logprobs = itertools.chain([None], unpack_logprobs(packed, len(prompt.tokens) - 1))
            tokens = map(Sampled, prompt.tokens, logprobs, prompt.offsets)
            self._pending.append(PromptLogprobs(tokens))

    def _decode(self, token: Token) -> Finish | None:
        params, stops = self._request.params, self._stops
        self._pending.append(Sampled(token.token, token.logprobs, self._offset))
        is_hidden = token.finish is Finish.STOP and not params.include_stop_str_in_output
        text = "" if is_hidden else self._detokenizer.add(token.token)
        if token.finish:
            text += self._detokenizer.rest()
        self._offset += len(text)
        text = stops.add(text, armed=token.position >= params.min_tokens)
        if finish := Finish.STOP if stops.found else token.finish:
            text += stops.held
        if self._constraint.answer:
            self._texts.append(text)
        parsed: list[Parsed] = self._calls.add(text, bool(finish)) if self._calls else [Text(text)]
        if self._constraint.must_call:  # Text can only be the start of a call that was cut short.
            parsed = [event for event in parsed if not isinstance(event, Text)]
        self._pending += parsed
        return finish

    def _is_holding(self) -> bool:
        parts = self._detokenizer, self._stops, self._calls
        return any(part is not None and part.is_holding for part in parts)

    def _reason(self, finish: Finish, last_token: int) -> FinishReason:
        if finish is Finish.LENGTH:
            return FinishReason.LENGTH
        if self._is_complete():
            has_called = self._calls and self._calls.calls
            return FinishReason.TOOL_CALLS if has_called else FinishReason.STOP
        is_eos = last_token in self._prepared.sampling.stop_tokens
        if not is_eos or last_token in self._request.params.stop_token_ids:
            return FinishReason.STOP  # The request's own stop cut it short.
        # A worker whose grammar has failed can only end the answer with EOS.
        field = "tools" if self._calls else "response_format"
        raise ApiError(f"{field}: the schema proved too complex to follow to its end.", field)

    def _is_complete(self) -> bool:
        if self._calls and self._calls.calls:
            return not self._calls.is_inside_call
        if self._constraint.must_call or not self._constraint.answer:
            return not self._constraint.must_call
        try:
            msgspec.json.decode("".join(self._texts), type=msgspec.Raw)
        except msgspec.DecodeError:
            return False
        except RecursionError:
            pass  # It is too deep to check, which is no fault of the grammar's.
        return True

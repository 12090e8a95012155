"""Writes a generation as one of OpenAI's responses, whole or as its stream's typed events."""

import itertools
import time
from collections.abc import Awaitable, Callable, Mapping

from router.api.blocks import Block, BlockKind, BlockReply
from router.conversation import Json
from router.errors import ApiError
from router.events import FinishReason
from router.generation import Generation

_ID_PREFIXES = {BlockKind.TEXT: "msg", BlockKind.REASONING: "rs", BlockKind.CALL: "fc"}
# What the API calls a block's text, in the types of its part and of its events.
_TEXT_TYPES = {
    BlockKind.TEXT: "output_text",
    BlockKind.REASONING: "reasoning_text",
    BlockKind.CALL: "function_call_arguments",
}


class ResponseReply(BlockReply):
    def __init__(
        self,
        generation: Generation,
        model: str,
        repeated_fields: Json,
        namespaced_functions: Mapping[str, Json],
        store: Callable[[Json], Awaitable[None]],
    ) -> None:
        super().__init__(generation)
        self._head = repeated_fields | {
            "model": model,
            "id": generation.id,
            "object": "response",
            "created_at": int(time.time()),
        }
        self._namespaced_functions = namespaced_functions
        self._store = store
        self._sequence_numbers = itertools.count()

    def begin(self) -> list[Json]:
        response = self._response("in_progress")
        return [
            self._event("created", response=response),
            self._event("in_progress", response=response),
        ]

    def open(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        added = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind is not BlockKind.CALL:
            item["content"] = []  # The next event adds its one part.
            added.append(self._block_event(block, "content_part.added", part=_part(block)))
        return added

    def grow(self, block: Block, text: str) -> list[Json]:
        return [self._block_event(block, f"{_TEXT_TYPES[block.kind]}.delta", delta=text)]

    def close(self, block: Block) -> list[Json]:
        text_done = f"{_TEXT_TYPES[block.kind]}.done"
        item = self._item(block, self._status())
        if block.kind is BlockKind.CALL:
            done = [self._block_event(block, text_done, arguments=block.text, name=item["name"])]
        else:
            done = [
                self._block_event(block, text_done, text=block.text),
                self._block_event(block, "content_part.done", part=_part(block)),
            ]
        return [*done, self._event("output_item.done", output_index=block.index, item=item)]

    def end(self) -> tuple[Json, list[Json]]:
        status = self._status()
        response = self._response(status)
        response["usage"] = self._usage()
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response, [self._event(status, response=response)]

    async def store(self, reply: Json) -> None:
        await self._store(reply)

    def fail(self, error: ApiError) -> list[Json]:
        response = self._response("failed")
        response["error"] = {"code": "server_error", "message": str(error)}
        return [self._event("failed", response=response)]

    def _status(self) -> str:
        is_cut_short = self.finished and self.finished.reason is FinishReason.LENGTH
        return "incomplete" if is_cut_short else "completed"

    def _response(self, status: str) -> Json:
        output = [self._item(block, "completed") for block in self.blocks]
        if output and status != "completed":
            output[-1]["status"] = "incomplete"
        return self._head | {
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "status": status,
            "output": output,
        }

    def _usage(self) -> Json:
        generation = self.generation
        return {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": generation.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        }

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": _item_id(block), "status": status}
        match block.kind:
            case BlockKind.TEXT:
                return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
            case BlockKind.REASONING:
                return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
            case BlockKind.CALL:
                call = {
                    "type": "function_call",
                    "call_id": f"call_{block.id}",
                    "name": block.name,
                    "arguments": block.text,
                }
                return item | call | self._namespaced_functions.get(block.name, {})

    def _block_event(self, block: Block, event_type: str, **fields: object) -> Json:
        if block.kind is not BlockKind.CALL:
            fields["content_index"] = 0
        if event_type.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(event_type, item_id=_item_id(block), output_index=block.index, **fields)

    def _event(self, event_type: str, **fields: object) -> Json:
        number = next(self._sequence_numbers)
        return {"type": f"response.{event_type}", "sequence_number": number, **fields}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Json:
    part: Json = {"type": _TEXT_TYPES[block.kind], "text": block.text}
    if block.kind is BlockKind.TEXT:
        part["annotations"] = []
        part["logprobs"] = []
    return part

"""What a request asks of its answer: how hard to think, and what JSON to write."""

from typing import Annotated, Any

from pydantic import Field

from router.api.schema.body import Body, TolerantBody
from router.request import SamplingParams, Schema

Effort = Annotated[str, Field(pattern="^[a-z]{0,16}$")]

ANY_OBJECT = Schema({"type": "object"}, strict=True)

# The fields with which one API or another steers its answer. Each API refuses those that it lacks.
STEERING_FIELDS = frozenset(SamplingParams.model_fields).union(
    """
    add_generation_prompt continue_final_message documents functions guided_choice guided_grammar
    guided_json guided_regex input instructions logprobs max_completion_tokens max_output_tokens
    messages output_config output_format parallel_tool_calls previous_response_id reasoning
    reasoning_effort response_format stop_sequences structured_outputs system text thinking
    top_logprobs
    """.split()
)


class ReasoningOptions(TolerantBody):
    """OpenAI's `reasoning`. Its other fields ask for summaries, which we never write."""

    effort: Effort | None = None


class NamedSchema(Body):
    """A JSON schema, as OpenAI's APIs give it."""

    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = False

    def to_schema(self) -> Schema:
        return Schema(self.definition, self.strict)

"""Each reason not to split a request, in the words that the dashboard and `disagg bench` show."""

from router.dispatch.reasons import Reason

# Each one follows "because", and must suit one request as well as several.
EXPLANATIONS: dict[str, str] = {
    Reason.SHORT_PROMPT: "a split would not have paid, as with a short or cached prompt",
    Reason.CONTEXT_BUSY: "the context workers were busy",
    Reason.GENERATION_BUSY: "the generation workers were busy",
    Reason.BELOW_THRESHOLD: "the uncached prompt was within max_local_prefill_length",
    Reason.NO_CONTEXT_WORKER: "no context worker could take the prompt",
    Reason.NO_GENERATION_WORKER: "no generation worker could take the request",
    Reason.RETRY: "a worker gave the request back, as after a failed KV transfer",
    Reason.MIGRATION: "the stream moved to another worker",
}

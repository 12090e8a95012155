"""What a JSON schema costs SmolLM2's throughput: the same batches with and without one."""

import asyncio
import statistics

import disagg
from disagg.bench.endpoint import Endpoint
from disagg.bench.stream import throughput

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 9
TOKENS = 96

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "born": {"type": "string", "format": "date"},
        "role": {"enum": ["author", "editor", "reader"]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
        "about": {"type": "string"},
    },
    "required": ["name", "age", "born", "role", "tags", "about"],
    "additionalProperties": False,
}
# No answer can complete so many items, so both sides write the same number of tokens.
PEOPLE = {"name": "people", "schema": {"type": "array", "items": PERSON, "minItems": 50}}
SIDES: dict[str, dict[str, object]] = {
    "free": {},
    "schema": {
        "ignore_eos": False,
        "response_format": {"type": "json_schema", "json_schema": PEOPLE},
    },
}


async def rate(server: Endpoint, count: int, side: str) -> float:
    fields = {"temperature": 0.8} | SIDES[side]
    answers = (server.stream(server.prompt(32), TOKENS, **fields) for _ in range(count))
    streams = await asyncio.gather(*answers)
    assert all(stream.tokens == TOKENS for stream in streams)
    return throughput(streams)


async def main() -> None:
    with disagg.serve(MODEL, port=0) as running:
        server = Endpoint.find(running.url)
        for streams in (1, 8):
            await rate(server, streams, "schema")
            rates: dict[str, list[float]] = {side: [] for side in SIDES}
            for round_ in range(ROUNDS):
                for side in sorted(SIDES, reverse=bool(round_ % 2)):
                    rates[side].append(await rate(server, streams, side))
            for side, each in rates.items():
                print(f"{streams} at once, {side}, tokens/s: {statistics.median(each):.1f}")
            costs = [100 * (1 - s / f) for f, s in zip(*rates.values(), strict=True)]
            low, median, high = statistics.quantiles(costs)
            print(f"{streams} at once, cost, %: {median:.1f} (quartiles {low:.1f}, {high:.1f})")


if __name__ == "__main__":
    asyncio.run(main())

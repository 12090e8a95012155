"""What a JSON schema costs SmolLM2's throughput: the same batches with and without one."""

import asyncio
import statistics

import httpx

import disagg
from benchmarks.load import connect, fresh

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
    "free": {"ignore_eos": True},
    "schema": {"response_format": {"type": "json_schema", "json_schema": PEOPLE}},
}


async def rate(server: httpx.AsyncClient, streams: int, side: str) -> float:
    async def answer() -> None:
        body = {"prompt": fresh(32), "max_tokens": TOKENS, "temperature": 0.8, "stream": True}
        response = await server.post("/v1/completions", json=body | SIDES[side])
        assert response.raise_for_status().content.count(b"data: {") == TOKENS

    clock = asyncio.get_running_loop().time
    start_s = clock()
    await asyncio.gather(*(answer() for _ in range(streams)))
    return streams * TOKENS / (clock() - start_s)


async def main() -> None:
    with disagg.serve(MODEL, port=0) as running:
        async with connect(running.url) as server:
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

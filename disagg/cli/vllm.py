"""Reads a `vllm serve` line as ours: drops the flags with no meaning here, and respells others."""

import logging
import re
from collections import deque
from dataclasses import dataclass

from workers.settings import SetupError

log = logging.getLogger(__name__)

# Flags that take no value, and that cannot change an answer.
_SWITCHES = """
    async-scheduling calculate-kv-scales disable-cascade-attn disable-custom-all-reduce
    disable-fastapi-docs disable-frontend-multiprocessing disable-hybrid-kv-cache-manager
    disable-log-requests disable-log-stats disable-uvicorn-access-log enable-auto-tool-choice
    enable-chunked-prefill enable-dbo enable-eplb enable-expert-parallel enable-flashinfer-autotune
    enable-log-requests enable-prompt-tokens-details enable-reasoning enable-request-id-headers
    enable-server-load-tracking enable-sleep-mode ep language-model-only numa-bind skip-mm-profiling
    trust-remote-code trust-request-chat-template use-tqdm-on-load use-v2-block-manager
    """.split()
# Flags that take a value, and that cannot change an answer.
_VALUED = """
    all2all-backend api-server-count attention-backend attention-config cc
    chat-template-content-format code-revision compilation-config config-format
    cudagraph-capture-sizes cuda-graph-sizes distributed-executor-backend download-dir eplb-config
    guided-decoding-backend kv-cache-memory-bytes kv-events-config kv-transfer-config
    limit-mm-per-prompt load-format long-prefill-token-threshold mamba-cache-mode
    mamba-ssm-cache-dtype max-cudagraph-capture-size max-log-len max-logprobs
    max-parallel-loading-workers max-seq-len-to-capture mm-encoder-tp-mode mm-processor-cache-gb
    mm-processor-cache-type model-impl moe-backend num-scheduler-steps optimization-level
    performance-mode prefix-caching-hash-algo reasoning-parser-plugin safetensors-load-strategy
    scheduling-policy seed stream-interval structured-outputs-config swap-space tokenizer-mode
    tool-call-parser tool-parser-plugin uvicorn-log-level
    """.split()
# Flags that mean nothing with these values. A quantized checkpoint names its own scheme.
_IDLE = {
    "generation-config": "auto",
    "max-model-len": "auto|-1",
    "quantization": "(awq|gptq|marlin|compressed.tensors|modelopt|mxfp4|moe_wna16).*",
    "runner": "auto|generate",
    "task": "auto|generate",
}
# Flags that would change the answers, unless they have one of the idle values above.
_REFUSED = """
    disable-sliding-window enable-lora generation-config hf-config-path hf-overrides
    logits-processors logprobs-mode lora-modules override-generation-config response-role
    return-tokens-as-token-ids rope-scaling rope-theta runner skip-tokenizer-init task
    tokenizer-revision
    """.split()
_SHORT = {
    "q": "quantization",
    "sc": "speculative-config",
    "dp": "data-parallel-size",
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
}
_DTYPES = {"half": "float16", "float": "float32"}
_FLAG = re.compile(r"(?P<dashes>--?)(?P<name>[a-zA-Z][\w.-]*)(?:=(?P<value>.*))?", re.DOTALL)


@dataclass(frozen=True)
class _VllmFlag:
    """One word of the line, such as `-tp=2`."""

    dashes: str
    spelling: str  # the name as it was written
    attached: str | None  # the value, if it follows an equals sign

    @property
    def name(self) -> str:
        name = self.spelling.replace("_", "-")
        return _SHORT.get(name, name)

    def peek_value(self, rest: deque[str]) -> str:
        if self.attached is not None:
            return self.attached
        return rest[0] if rest else ""

    def drop_value(self, rest: deque[str]) -> None:
        if self.attached is None and rest:
            rest.popleft()
        # A flag such as --cudagraph-capture-sizes takes any number of values.
        while "sizes" in self.name and rest and rest[0].isdigit():
            rest.popleft()

    def respelled(self) -> str:
        dashes = "--" if self.name in _SHORT.values() else self.dashes
        if self.attached is None:
            return f"{dashes}{self.name}"
        return f"{dashes}{self.name}={self.attached}"


def translate(words: list[str]) -> list[str]:
    """Any flag that is unknown here is left for the parser to refuse."""
    ours = []
    ignored = []
    rest = deque(words)
    while rest:
        word = rest.popleft()
        parts = _FLAG.fullmatch(word)
        if parts is None:
            ours.append(word)
            continue
        flag = _VllmFlag(parts["dashes"], parts["name"], parts["value"])
        value = flag.peek_value(rest)
        if _is_meaningless_switch(flag.name):
            ignored.append(word)
        elif _is_meaningless_with(flag.name, value):
            ignored.append(flag.dashes + flag.spelling)
            flag.drop_value(rest)
        elif flag.name in _REFUSED:
            raise SetupError(f"--{flag.name} would change the answers, and is not supported.")
        elif flag.name == "data-parallel-size":
            # Each of vLLM's replicas both prefills and decodes.
            ours += ["--context", "0", "--generation"]
            if flag.attached:
                ours.append(flag.attached)
        elif flag.name == "dtype" and value in _DTYPES:
            ours.append(f"--dtype={_DTYPES[value]}")
            flag.drop_value(rest)
        else:
            ours.append(flag.respelled())
    if ignored:
        log.warning("Ignoring what has no meaning here: %s", ", ".join(ignored))
    return ours


def _is_meaningless_switch(name: str) -> bool:
    is_optimization_level = name in ("O0", "O1", "O2", "O3")
    return is_optimization_level or name.removeprefix("no-") in _SWITCHES


def _is_meaningless_with(name: str, value: str) -> bool:
    # vLLM sets one key of a JSON flag with a dot, as in --limit-mm-per-prompt.image=0.
    if name.partition(".")[0] in _VALUED:
        return True
    return name in _IDLE and re.fullmatch(_IDLE[name], value) is not None

import shlex

import pytest

import disagg
from disagg.cli import main, serving
from disagg.config import vllm_flags
from disagg.config.merge import load
from disagg.config.options import OPTIONS
from disagg.flags import Flags
from router.settings import Pairing, RouterSettings, TextSettings
from workers.protocol import Role
from workers.settings import SetupError, Speculation, TransferMode, WorkerSettings

FILE = """\
# A café's server
model: some/model
port: 9000
max_batch_size: 8
free_gpu_memory_fraction: 0.25
kv_cache_config: {tokens_per_block: 16, max_tokens: 1024}
context_servers:
  num_instances: 2
  router:
    type: round_robin
  disable_overlap_scheduler: True
  cuda_graph_config:
  kv_cache_config:
    max_tokens: 4096
  cache_transceiver_config:
    backend: DEFAULT
generation_servers:
"""


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        path = tmp_path / "config.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(Flags(config=path, **flags))

    return read


def test_a_role_wins_over_the_top_and_a_flag_over_both(read):
    config = read(FILE, port=1, transfer="sync", generation=3)
    context, generation = config.workers[Role.CONTEXT], config.workers[Role.GENERATION]
    assert (context.cache_tokens, generation.cache_tokens) == (4096, 1024)
    assert (context.tokens_per_block, context.max_batch_size) == (16, 8)
    assert (context.overlap, generation.overlap) == (False, True)
    assert context.transfer_mode is generation.transfer_mode is TransferMode.SYNC
    assert (config.port, list(config.counts.values())) == (1, [2, 3])
    assert config.router.context_pairing is Pairing.ROUND_ROBIN


@pytest.mark.parametrize(("split", "limit"), [(None, 64), ("auto", None), ("always", 0)])
def test_the_split_flag_wins_over_a_fixed_rule(read, split, limit):
    rule = "conditional_disagg_config: {max_local_prefill_length: 64}\n"
    assert read(FILE + rule, split=split).router.max_local_prefill_tokens == limit


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n"),
        "---\n" + FILE + "...\n",
        FILE.replace("9000", '"9000"').replace("True", "yes").replace("DEFAULT", "nixl"),
        FILE.replace("1024", "1_024").replace("4096", "4.096e+3"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, saved):
    assert read(saved) == read(FILE)


def test_keys_without_meaning_are_named_in_one_warning(read, caplog):
    assert read(FILE + "  urls: [localhost:8002]\nbackend: pytorch\n") == read(FILE)
    (warning,) = caplog.messages
    assert warning.endswith("generation_servers.urls, backend")


def test_the_environment_can_switch_overlap_off(read, monkeypatch):
    monkeypatch.setenv("TRTLLM_DISABLE_KV_CACHE_TRANSFER_OVERLAP", "1")
    assert read(FILE).workers[Role.CONTEXT].transfer_mode is TransferMode.SYNC
    assert load(Flags("m", transfer="async")).workers[Role.CONTEXT].transfer_mode == "async"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILE + "  max_bach_size: 1", "nearest is generation_servers.max_batch_size"),
        (FILE + "max_tokens: 1", "nearest is kv_cache_config.max_tokens"),
        (FILE + "speculative_config: {method: medusa}", "decoding_type cannot be 'medusa'"),
        (FILE + "speculative_config: {method: eagle3}", "Eagle3 needs a speculative_model"),
        (FILE + "disagg_cluster: {}", "'disagg_cluster' is not a supported key.$"),
        (FILE + "context_parallel_size: 2", "'context_parallel_size' is not a supported key"),
        (FILE + "  kv_cache_config: {dtype: nvfp4}", "kv_cache_config.dtype cannot be 'nvfp4'"),
        (FILE + "  max_batch_size: 0", "generation_servers.max_batch_size cannot be 0"),
        (FILE + "  max_batch_size: yes", "generation_servers.max_batch_size cannot be True"),
        (FILE + "  num_instances: 0", "must be a generation worker"),
        (FILE + "  batch_invariant: true", "batch_invariant differs by role"),
        (FILE + "itl_goal_ms: 0", "itl_goal_ms cannot be 0"),
        (FILE + "tenants: [{name: a}]", "tenant a needs one of api_key and api_key_env"),
        (FILE + "tenants: [{name: a, api_key_env: UNSET_KEY}]", "UNSET_KEY is not set"),
        (FILE + "tenants: [{name: a, api_key: k}, {name: b, api_key: k}]", "a key and a name"),
        (FILE + "tenants: [{name: a, api_key: [secret]}]", "api_key cannot be what it is"),
        (FILE + "router_nodes: [10.0.0.2]", "needs a Ray cluster"),
        (FILE + "port: 1", "line 18: port is set twice"),
        (FILE + "\tdtype: auto", "line 18.*spaces"),
        (FILE.replace("model: ", "model:\xa0"), "no-break spaces"),
        (FILE.encode("latin-1"), "not UTF-8"),
        ("model: !!python/object/apply:os.getcwd []", "line 1"),
        ("- model", "keys and values"),
        ("", "no model"),
    ],
)
def test_a_wrong_file_gets_one_line_that_names_the_cause(read, content, message):
    with pytest.raises(SetupError, match=message) as refusal:
        read(content)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "section",
    [
        "router: {use_tokens: true}",
        "cache_transceiver_config: {enable_cache_transceiver: true}",
        "kv_cache_config: {secondary_offload_min_priority: 10}",
        "build_config: {max_batch_size: 2}",
        "enable_lm_head_tp_in_adp: false",
        "gather_generation_logits: true",
        "max_input_len: 256000",
        "max_beam_width: 4",
        "context_parallel_size: 1",
        "pytorch_backend_config: {use_cuda_graph: false}",
        "kv_cache_config: {mamba_ssm_cache_dtype: float32}",
    ],
)
def test_tuning_that_only_tensorrt_llm_has_changes_nothing(read, section):
    assert read(f"{FILE}  {section}") == read(FILE)


@pytest.mark.parametrize(
    ("section", "theirs", "ours"),
    [
        ("cache_transceiver_config: {backend: %s}", "MPI", "default"),
        ("cache_transceiver_config: {backend: %s}", "MOONCAKE", "default"),
        ("router: {type: %s}", "conversation", "kv_cache_aware"),
    ],
)
def test_a_choice_that_is_not_built_gets_a_stand_in_and_a_warning(
    read, caplog, section, theirs, ours
):
    config = read(f"{FILE}  {section % theirs}")
    assert f"{theirs} (read as {ours})" in caplog.text
    assert config == read(f"{FILE}  {section % ours}")


def test_sizes_follow_the_device_unless_they_are_set(read):
    def sizes(text, *where):
        worker = read(f"model: m\n{text}").worker(Role.GENERATION, *where)
        return worker.max_batch_size, worker.max_num_tokens

    assert (sizes("", "cpu"), sizes("", "cuda")) == ((64, 512), (256, 8192))
    assert sizes("", "cuda", True) == (64, 8192)
    assert sizes("max_batch_size: 100\nmax_num_tokens: 500", "cuda", True) == (100, 500)


def test_any_wish_about_workers_overrides_the_one_worker_of_a_lone_gpu(read):
    assert read("model: m").chooses_counts
    assert not read("model: m\ncontext_servers: {max_num_tokens: 9}").chooses_counts
    for flags in ({"context": 1}, {"generation": 1}, {"split": "always"}):
        assert not read("model: m", **flags).chooses_counts


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("{}", ("NGram", 8)),
        ("", None),
        ("{decoding_type: NGram, prompt_lookup_num_tokens: 3, is_keep_all: true}", ("NGram", 3)),
        ("{method: ngram, num_speculative_tokens: 99, prompt_lookup_max: 4}", ("NGram", 16)),
        ("{decoding_type: MTP, num_nextn_predict_layers: 2}", ("MTP", 2)),
        ("{method: qwen3_next_mtp, num_speculative_tokens: 1}", ("MTP", 1)),
        ("{decoding_type: Eagle, speculative_model_dir: e}", ("Eagle3", 4, "e")),
        ("{decoding_type: Draft_Target, speculative_model: d}", ("DraftTarget", 4, "d")),
        ("{model: d, num_speculative_tokens: 5}", ("DraftTarget", 5, "d")),
    ],
)
def test_speculation_is_read_in_each_peers_spelling_and_a_draft_model_serves_both_roles(
    read, keys, expected
):
    context, generation = read(f"{FILE}  speculative_config: {keys}").workers.values()
    assert generation.speculation == (expected and Speculation(*expected))
    is_shared = expected and expected[0] != "NGram"
    assert context.speculation == (generation.speculation if is_shared else Speculation("NGram", 8))


def test_use_cuda_graph_is_honoured(read):
    context, generation = read(
        "model: m\nuse_cuda_graph: no\ncontext_servers: {use_cuda_graph: yes}"
    ).workers.values()
    assert context.graphs and not generation.graphs


def from_line(line):
    return load(serving.flags_of(main.parse(["serve", *shlex.split(line)])))


def test_a_vllm_line_means_what_the_keys_do(read, caplog):
    config = from_line(
        "--trust-remote-code --seed 0 m --served-model-name a b -tp 2 -pp=2 --max_model_len 8K "
        "--max-num-seqs 4 --max-num-batched-tokens 2k --gpu-memory-utilization .5 --block-size 16 "
        "--no-enable-prefix-caching --enforce-eager --dtype half -q awq_marlin -O3 --revision v1 "
        "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 "
        "--mm-processor-cache-gb=0 --cudagraph-capture-sizes 1 2 --speculative-config null"
    )
    (warning,) = caplog.messages
    assert all(flag in warning for flag in ("--trust-remote-code", "-q", "--tool-call-parser"))
    assert config == read(
        "{model: m, served_model_name: [a, b], tensor_parallel_size: 2, pipeline_parallel_size: 2, "
        "max_seq_len: 8192, max_batch_size: 4, max_num_tokens: 2000, use_cuda_graph: false, "
        "dtype: float16, revision: v1, reasoning_parser: auto, speculative_config: null, "
        "kv_cache_config: {free_gpu_memory_fraction: 0.5, tokens_per_block: 16, "
        "enable_block_reuse: false}}"
    )
    assert list(from_line("--model m -dp 3").counts.values()) == [0, 3]


@pytest.mark.parametrize(
    "flag", ["--hf-overrides {}", "--generation-config vllm", "--lora-target-modules o_proj"]
)
def test_a_vllm_flag_that_would_change_the_answer_is_refused(flag):
    with pytest.raises(SetupError, match="would change the answers"):
        from_line(f"m {flag}")


def test_adapters_are_named_as_in_vllm(read):
    both = """--lora-modules a=/x=y '{"name":"b","path":"org/b","base_model_name":"m"}'"""
    config = from_line(f"m --enable-lora --max-loras 2 --max-lora-rank 64 {both}")
    assert config.adapters == {"a": "/x=y", "b": "org/b"}
    assert {(w.max_loras, w.max_lora_rank) for w in config.workers.values()} == {(2, 64)}
    assert read("model: m\nenable-lora: true\nlora-modules: [a=/x]").adapters == {"a": "/x"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lora-modules a=/x", "needs --enable-lora"),
        ("--enable-lora --lora-modules /x", "NAME=PATH"),
        ("--enable-lora --lora-modules a=/x a=/y", "a is taken"),
        ("--enable-lora --lora-modules m=/x", "m is taken"),
    ],
)
def test_a_wrong_list_of_adapters_is_refused(flags, words):
    with pytest.raises(SetupError, match=words):
        from_line(f"m {flags}")


VLLM_FILE = """
model: m
host: 0.0.0.0
served-model-name: [a, b]
tensor-parallel-size: 2
data_parallel_size: 3
max-model-len: 8K
dtype: half
quantization: awq
enforce_eager: true
no-enable-prefix-caching: true
enable-lora: false
uvicorn-log-level: info
compilation-config: {level: 3}
api-key: secret
kv-offloading-size: 1.5
otlp-traces-endpoint: grpc://127.0.0.1:4317
root-path: llm/
speculative-config: '{"method": "ngram", "num_speculative_tokens": 3}'
"""


def test_a_vllm_file_means_what_its_flags_do(read, monkeypatch):
    monkeypatch.delenv("DISAGG_API_KEY", raising=False)
    config = read(VLLM_FILE)
    assert config == from_line(
        "m --host 0.0.0.0 --served-model-name a b -tp 2 -dp 3 --max-model-len 8K --dtype float16 "
        "--enforce-eager --no-enable-prefix-caching --no-enable-lora --api-key secret "
        "--kv-offloading-size 1.5 --otlp-traces-endpoint grpc://127.0.0.1:4317 --root-path /llm "
        "--spec-method ngram -sc.num_speculative_tokens=3"
    )
    assert config.workers[Role.GENERATION].host_cache_bytes == 3 << 29
    assert (config.router.root_path, config.api_key) == ("/llm", "secret")
    assert config.router.otlp_traces_endpoint == "grpc://127.0.0.1:4317"
    overridden = read(VLLM_FILE, api_key="other", max_model_len=9)
    assert (overridden.api_key, overridden.workers[Role.GENERATION].max_seq_len) == ("other", 9)


@pytest.mark.parametrize("value", ["", '""', "[]", "[a, b]"])
def test_a_files_api_key_that_is_not_one_key_does_not_open_the_server(read, value, monkeypatch):
    monkeypatch.delenv("DISAGG_API_KEY", raising=False)
    with pytest.raises(SetupError, match="key"):
        read(f"model: m\napi-key: {value}")


def test_all_that_is_unknown_or_lacking_is_named_at_once(read):
    with pytest.raises(SetupError) as refused:
        read("{model: m, prot: 1, enable-elastic-ep: true, kv_cache_config: {sise: 1}}")
    assert all(each in str(refused.value) for each in ("prot", "elastic-ep", "config.sise"))
    with pytest.raises(SetupError, match=r"(?s)--uds .*--headless "):
        from_line("m --uds a.sock --headless")


@pytest.mark.parametrize(
    ("flag", "nearest"),
    [
        ("--enable-elastic-ep", "disagg scale"),
        ("--enable-server-load-tracking", "/metrics"),
        ("--load-format dummy", "safetensors"),
        ("--allowed-local-media-path /", "data URLs"),
        ("""--kv-transfer-config '{"kv_connector": "LMCacheConnectorV1"}'""", "--kv-offloading"),
        ("-n 2", "--ray-address"),
    ],
)
def test_a_flag_for_a_feature_that_we_lack_is_refused_with_the_nearest_thing(flag, nearest):
    with pytest.raises(SetupError, match=nearest):
        from_line(f"m {flag}")


@pytest.mark.parametrize(
    ("flags", "images"),
    [
        ("", 100),
        ("--limit-mm-per-prompt.video 0", 100),
        ("--limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video=0", 2),
        ("""--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}, "audio": 1}'""", 2),
        ("--limit-mm-per-prompt image=2,video=0", 2),
        ("--language-model-only", 0),
    ],
)
def test_each_of_vllms_ways_to_limit_images(flags, images):
    assert from_line(f"m {flags}").router.max_images == images


def test_a_nested_setting_of_the_image_processor_may_be_given_with_dots():
    config = from_line("m --mm-processor-kwargs.size.longest_edge 512")
    assert config.processor_kwargs == {"size": {"longest_edge": 512}}


def test_a_file_may_have_vllms_spellings_of_the_keys_for_images(read):
    router = read("{model: m, limit-mm-per-prompt.image: 3, allowed-media-domains: A.org}").router
    assert (router.max_images, router.media_hosts) == (3, ("a.org",))


@pytest.mark.parametrize(
    "flag",
    [
        "--limit-mm-per-prompt.images 2",
        "--limit-mm-per-prompt.image=-1",
        "--allowed-media-domains *.a.org",
        "--allowed-media-domains https://a.org",
    ],
)
def test_a_setting_for_images_that_would_not_do_what_it_says_is_refused(flag):
    with pytest.raises(SetupError, match=r"limit_mm_per_prompt|allowed_media_domains"):
        from_line(f"m {flag}")


def test_a_load_format_that_reads_the_same_files_changes_nothing():
    assert from_line("m --load-format runai_streamer") == from_line("m")


def test_no_flag_of_ours_is_taken_for_one_that_we_ignore_or_lack():
    theirs = {*vllm_flags.HARMLESS_SWITCHES, *vllm_flags.HARMLESS_VALUED, *vllm_flags.NEAREST}
    assert not theirs & {name.replace("_", "-") for name in OPTIONS}


def test_a_tenants_name_may_be_any_printable_text(read):
    config = read("{model: m, tenants: [{name: Zoë team, api_key: k}]}")
    assert config.router.tenants[-1].name == "Zoë team"
    with pytest.raises(SetupError, match="printable"):
        read('{model: m, tenants: [{name: "a\\nb", api_key: k}]}')


def test_with_nothing_set_each_package_gets_its_own_defaults(monkeypatch):
    monkeypatch.delenv("DISAGG_API_KEY", raising=False)
    monkeypatch.delenv("DISAGG_ADMIN_KEY", raising=False)
    config = load(Flags("m"))
    assert config.router == RouterSettings()
    assert config.text == TextSettings()
    assert config.workers[Role.CONTEXT] == WorkerSettings(speculation=Speculation("NGram", 8))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"kv_cache_dtype": "int4"}, "kv_cache_dtype cannot be 'int4'. Choose from auto, fp8, "),
        ({"context": -1}, "context cannot be -1. Choose from 0 to 1024."),
        ({"block_size": 0}, "the flags: kv_cache_config.tokens_per_block cannot be 0"),
        ({"speculative_config": "{"}, "--speculative-config is not JSON"),
    ],
)
def test_a_wrong_option_is_refused_with_what_would_work(option, message):
    with pytest.raises(SetupError, match=message):
        load(Flags("m", **option))


@pytest.mark.parametrize("name", ["prot", "self"])
def test_a_misspelled_option_of_serve_is_a_type_error(name):
    with pytest.raises(TypeError, match=f"'{name}'"), disagg.serve("m", **{name: None}):
        pass

"""A real checkpoint that answers from a script, so that a tool loop needs no trained model.

Each answer is one token. The chat template ends the prompt with a cue, which is one token too, and
the weights map each cue to its answer. After any other token comes EOS.
"""

import torch
import transformers

from tests.checkpoints import EOS, VOCABULARY, save_tokenizer

# The cue is the last question's word, or "called" once the model has called a tool for it.
_CUE = """
{%- set script = namespace(cue="called") -%}
{%- for message in messages -%}
    {%- for word in WORDS if message.role == "user" and word in message.content | string -%}
        {%- set script.cue = word -%}
    {%- endfor -%}
    {%- if message.tool_calls -%}{%- set script.cue = "called" -%}{%- endif -%}
{%- endfor -%}
{{- "{cue " ~ script.cue ~ "}" if add_generation_prompt -}}
"""


def save(folder, template, answers, last_answer):
    """`answers` are by a word of the question. `last_answer` follows a tool's result."""
    script = answers | {"called": last_answer}
    added = [text for word, answer in script.items() for text in (f"{{cue {word}}}", answer)]
    save_tokenizer(folder, template + _CUE.replace("WORDS", repr(list(answers))), added)
    config = transformers.MistralConfig(
        vocab_size=VOCABULARY + len(added),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        sliding_window=64,  # An agent's prompt has some 50,000 bytes, and each is a token.
        max_position_embeddings=1 << 17,
        eos_token_id=EOS,
    )
    model = transformers.MistralForCausalLM(config)
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    with torch.no_grad():
        for weight in (*model.model.layers.parameters(), embedding, head):
            weight.zero_()
        embedding[:, 0] = 1
        head[EOS, 0] = 10
        for number, cue in enumerate(range(VOCABULARY, config.vocab_size, 2), start=1):
            embedding[cue] = torch.eye(config.hidden_size)[number]
            head[cue + 1, number] = 10
    model.save_pretrained(folder)

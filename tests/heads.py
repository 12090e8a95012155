"""Tiny MTP and EAGLE-3 heads, built from transformers' layers, trained, and saved as published."""

import functools
import json
import re
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from tests import checkpoints
from workers.settings import DecodingType, Speculation

PROMPT, ANSWER = checkpoints.prompt(13), 24
_HIDDEN = 48


class Mtp(nn.Module):
    def __init__(self, family, target):
        super().__init__()
        changes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_only_layers": []}
        changes |= {"layer_types": ["full_attention"]} if family == "qwen3_next" else {}
        changes |= {"indexer_types": ["full"]} if family == "glm_moe_dsa" else {}
        self.body = checkpoints.randomized(checkpoints.configured(family, **changes), seed=1)
        norm = type(self.body.model.norm)
        self.enorm, self.hnorm = (norm(_HIDDEN, target.config.rms_norm_eps) for _ in "eh")
        self.eh_proj = nn.Linear(2 * _HIDDEN, _HIDDEN, bias=False)
        self.logits = lambda hidden: target.lm_head(hidden)
        self.embed = lambda tokens: target.model.embed_tokens(tokens)

    def enter(self, states):
        return states[-1][0]

    def forward(self, tokens, hidden):
        """Returns the logits, and what the next pass reads."""
        x = self.eh_proj(torch.cat([self.enorm(self.embed(tokens)), self.hnorm(hidden)], dim=1))
        out = self.body.model(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
        return self.logits(out), out

    def save(self, family, folder):
        """Beside the target's own weights."""
        shutil.copytree(checkpoints.tiny(family), folder)
        self.body.save_pretrained(scratch := folder / "head")
        weights = load_file(scratch / "model.safetensors")
        weights |= {name: w for name, w in self.state_dict().items() if "body" not in name}
        layer = "model.layers.3."
        names = {"model.layers.0.": layer, "model.norm": f"{layer}shared_head.norm"}
        names |= {"lm_head": f"{layer}shared_head.head", "model.embed": f"{layer}embed", "": layer}
        if family == "qwen3_next":
            del weights["lm_head.weight"], weights["model.embed_tokens.weight"]
            names = {"model.": "mtp.", "eh_proj": "mtp.fc", "enorm": "mtp.pre_fc_norm_embedding"}
            names["hnorm"] = "mtp.pre_fc_norm_hidden"
        weights = {
            re.sub(f"^({'|'.join(names)})", lambda m: names[m[0]], k): w for k, w in weights.items()
        }
        save_file(weights, folder / "model-head.safetensors")
        index = json.loads((path := folder / "model.safetensors.index.json").read_text())
        index["weight_map"] |= dict.fromkeys(weights, "model-head.safetensors")
        path.write_text(json.dumps(index))


class Eagle3(nn.Module):
    """It knows the tokens that the target wrote, and some others."""

    def __init__(self, target, answer, norm_before_residual):
        super().__init__()
        self.config = checkpoints.configured("llama", num_hidden_layers=1, attention_bias=False)
        self.config._attn_implementation, self.norms_first = "sdpa", norm_before_residual
        body = checkpoints.randomized(self.config, seed=1).model
        self.midlayer, self.norm, self.rotary = body.layers[0], body.norm, body.rotary_emb
        self.midlayer.hidden_norm = type(self.norm)(_HIDDEN, self.config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * _HIDDEN, outputs, bias=False))
        self.known = torch.tensor(sorted({*answer, *range(0, 200, 3)}))
        self.fc = nn.Linear(3 * _HIDDEN, _HIDDEN, bias=False)
        self.lm_head = nn.Linear(_HIDDEN, len(self.known), bias=False)
        self.embed = lambda tokens: target.model.embed_tokens(tokens)

    def enter(self, states):
        return self.fc(torch.cat([states[n][0] for n in (2, 1, 0)], dim=1))  # of a model of 3

    def forward(self, tokens, hidden):
        layer = self.midlayer
        normed = layer.hidden_norm(hidden)
        x = torch.cat([layer.input_layernorm(self.embed(tokens)), normed], dim=1)[None]
        angles = self.rotary(x, torch.arange(len(tokens))[None])
        out = (normed if self.norms_first else hidden) + layer.self_attn(x, angles, None)[0][0]
        out = out + layer.mlp(layer.post_attention_layernorm(out))
        logits = torch.full((len(tokens), checkpoints.VOCABULARY), -1e9)
        return logits.index_copy(1, self.known, self.lm_head(self.norm(out))), out

    def save(self, family, folder):
        """As EAGLE's own code writes it or, with the norm first, as `speculators` does."""
        folder.mkdir()
        weights = self.state_dict() | {"d2t": self.known - torch.arange(len(self.known))}
        weights["t2d"] = torch.isin(torch.arange(checkpoints.VOCABULARY), self.known)
        config = json.loads(self.config.to_json_string())
        if self.norms_first:
            weights = {name.replace("midlayer", "layers.0"): w for name, w in weights.items()}
            weights["embed_tokens.weight"] = self.embed(torch.arange(checkpoints.VOCABULARY))
            config = {"transformer_layer_config": config, "norm_before_residual": True}
        save_file(weights, folder / "model.safetensors")
        config["draft_vocab_size"] = len(self.known)
        (folder / "config.json").write_text(json.dumps(config))


@functools.cache
def trained(family, kind):
    """Returns the head's folder, and a function that drafts greedily after some tokens.

    It learns the target's one answer to PROMPT, which takes a second or two.
    """
    target = checkpoints.reference(checkpoints.tiny(family)).requires_grad_(False)
    tokens = list(PROMPT)
    for _ in range(ANSWER):
        tokens.append(int(checkpoints.logprobs(checkpoints.tiny(family), tokens)[-1].argmax()))

    def states(tokens):
        return target(
            torch.tensor([tokens]), output_hidden_states=True, use_cache=False
        ).hidden_states

    torch.manual_seed(0)
    head = Mtp(family, target) if kind == "MTP" else Eagle3(target, tokens, kind == "speculators")
    optimizer, seen, ids = (
        torch.optim.Adam(head.parameters(), 5e-3),
        states(tokens),
        torch.tensor(tokens),
    )
    for _ in range(40):
        logits, _ = head(ids[1:-1], head.enter(seen)[:-2])
        optimizer.zero_grad()
        F.cross_entropy(logits, ids[2:]).backward()
        optimizer.step()
    folder = checkpoints.tiny(family).with_name(f"{family}-{kind}")
    head.requires_grad_(False).save(family, folder)

    def draft(tokens, count):
        hidden, fed = head.enter(states(tokens[:-1])), tokens[1:]
        for _ in range(count):
            logits, out = head(torch.tensor(fed), hidden)
            hidden, fed = torch.cat([hidden, out[-1:]]), [*fed, int(logits[-1].argmax())]
        return fed[-count:]

    return folder, draft


def blurred(family):
    """A model that agrees with the tiny one about half of the time."""
    folder = checkpoints.tiny(family).with_name(f"{family}-blurred")
    if not folder.exists():
        for path in shutil.copytree(checkpoints.tiny(family), folder).glob("*.safetensors"):
            weights = load_file(path)
            save_file({name: (w * 16).round() / 16 for name, w in weights.items()}, path)
    return folder


def served(family, drafter):
    """The target's folder, and the settings for its drafter."""
    if drafter == "NGram":
        return checkpoints.tiny(family), Speculation(DecodingType.NGRAM, 4)
    if drafter == "DraftTarget":
        return checkpoints.tiny(family), Speculation(
            DecodingType.DRAFT_TARGET, 4, str(blurred(family))
        )
    folder, _ = trained(family, drafter)
    if drafter == "MTP":
        return folder, Speculation(DecodingType.MTP, 4)
    return checkpoints.tiny(family), Speculation(DecodingType.EAGLE3, 4, str(folder))

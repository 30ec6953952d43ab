"""Random draft heads in the published layouts, each with its published definition in plain torch.

The definitions use the papers' indexing (entry i reads hidden state i and token i+1) and no KV cache.
"""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.checkpoints import VOCAB, random_weight, tiny_model

WIDTH, HEADS, KV_HEADS, HEAD_DIM, INNER, THETA, EPS = 48, 4, 2, 12, 56, 3000.0, 1e-5
TARGET_LAYERS = 7
BLOCK = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "num_hidden_layers": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": EPS,
    "rope_theta": THETA,
}
DRAFT_IDS = torch.tensor([id for id in range(VOCAB) if id % 11 != 10])


def block_shapes(prefix, inputs=WIDTH, input_norm=True):
    shapes = {
        "self_attn.q_proj": (HEADS * HEAD_DIM, inputs),
        "self_attn.k_proj": (KV_HEADS * HEAD_DIM, inputs),
        "self_attn.v_proj": (KV_HEADS * HEAD_DIM, inputs),
        "self_attn.o_proj": (WIDTH, HEADS * HEAD_DIM),
        "mlp.gate_proj": (INNER, WIDTH),
        "mlp.up_proj": (INNER, WIDTH),
        "mlp.down_proj": (WIDTH, INNER),
        "post_attention_layernorm": (WIDTH,),
        **({"input_layernorm": (WIDTH,)} if input_norm else {}),
    }
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


@dataclass
class Head:
    folder: object
    flags: dict
    weights: dict = None
    window = 512

    def save(self, config, shapes, reduced=False, pickled=False):
        torch.manual_seed(1)
        tensors = {name: random_weight(name, *shape) for name, shape in shapes.items()}
        if "fc.bias" in tensors:  # with no norm in its loop, this head's activations would double at each draft
            tensors["fc.weight"] /= 2
        self.weights = {name: tensor.float() for name, tensor in tensors.items()}
        if reduced:
            tensors["d2t"] = DRAFT_IDS - torch.arange(len(DRAFT_IDS))
            tensors["t2d"] = torch.isin(torch.arange(VOCAB), DRAFT_IDS)
            config = {**config, "draft_vocab_size": len(DRAFT_IDS)}
        self.folder.mkdir(exist_ok=True)
        (self.folder / "config.json").write_text(json.dumps(config))
        if pickled:
            torch.save(tensors, self.folder / "pytorch_model.bin")
        else:
            save_file(tensors, self.folder / "model.safetensors")
        self.flags["speculative_draft_model_path"] = str(self.folder)

    def norm(self, name, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], EPS)

    def linear(self, name, x):
        return torch.nn.functional.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def block(self, prefix, residual, attention_input):
        q, k, v = (
            self.linear(f"{prefix}self_attn.{name}_proj", attention_input).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
            for name in "qkv"
        )
        angles = torch.arange(len(residual))[:, None] * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        turned = (torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles) for x in (q, k))
        q, k = (torch.cat([x.real, x.imag], -1) for x in turned)
        seen = torch.ones(len(residual), len(residual), dtype=torch.bool).tril().triu(1 - self.window)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        x = residual + self.linear(f"{prefix}self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        normed = self.norm(f"{prefix}post_attention_layernorm", x)
        gate, up = (self.linear(f"{prefix}mlp.{name}_proj", normed) for name in ("gate", "up"))
        return x + self.linear(f"{prefix}mlp.down_proj", torch.nn.functional.silu(gate) * up)

    def widened(self, logits):
        return torch.full((VOCAB,), -torch.inf).index_put((DRAFT_IDS,), logits)

    @torch.no_grad()
    def logits(self, target_folder, tokens, drafts):
        """For the draft that follows `tokens`, the last of them just sampled, and the earlier `drafts`."""
        target = AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
        states = [each[0] for each in target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states]
        embedding = self.weights.get("embed_tokens.weight", target.model.embed_tokens.weight)
        return self.define(target, states, embedding[tokens + drafts], len(drafts))


class Eagle(Head):
    """The authors' layout: a pickle, a bias on fc, no norm before the first block, the target's output layer."""

    def __init__(self, folder):
        super().__init__(folder, {"speculative_algorithm": "EAGLE"})
        shapes = {"fc.weight": (WIDTH, 2 * WIDTH), "fc.bias": (WIDTH,), "embed_tokens.weight": (VOCAB, WIDTH)}
        shapes |= block_shapes("layers.0.", input_norm=False) | block_shapes("layers.1.")
        self.save({**BLOCK, "num_hidden_layers": 2}, shapes, pickled=True)

    def define(self, target, states, embedded, depth):
        hidden = states[-1]
        for _ in range(depth + 1):
            x = self.linear("fc", torch.cat([embedded[1 : len(hidden) + 1], hidden], -1))
            x = self.block("layers.0.", x, x)
            x = self.block("layers.1.", x, self.norm("layers.1.input_layernorm", x))
            hidden = torch.cat([hidden, x[-1:]])
        return target.lm_head(hidden[-1])


class SpeculatorsEagle(Head):
    def __init__(self, folder):
        super().__init__(folder, {"speculative_algorithm": "EAGLE"})
        shapes = {"fusion_fc.weight": (WIDTH, 2 * WIDTH), **block_shapes("transformer.")}
        shapes |= {"embedding_layernorm.weight": (WIDTH,), "pre_lm_head_layernorm.weight": (WIDTH,)}
        self.save({"speculators_model_type": "eagle", "layernorms": True, "transformer_layer_config": BLOCK}, shapes)

    def define(self, target, states, embedded, depth):
        hidden, embedded = states[-1], self.norm("embedding_layernorm", embedded)
        for _ in range(depth + 1):
            x = self.linear("fusion_fc", torch.cat([embedded[1 : len(hidden) + 1], hidden], -1))
            x = self.block("transformer.", x, self.norm("transformer.input_layernorm", x))
            hidden = torch.cat([hidden, self.norm("pre_lm_head_layernorm", x[-1:])])
        return target.lm_head(hidden[-1])


class Eagle3(Head):
    """SpecForge's layout, with the default taps."""

    prefix, taps, norm_before_residual, extra_shapes = "midlayer.", (2, 3, 4), False, {}
    config, later_blocks = {**BLOCK, "architectures": ["LlamaForCausalLMEagle3"]}, ()

    def __init__(self, folder):
        super().__init__(folder, {"speculative_algorithm": "EAGLE3"})
        shapes = {"fc.weight": (WIDTH, 3 * WIDTH), "norm.weight": (WIDTH,), "lm_head.weight": (len(DRAFT_IDS), WIDTH)}
        shapes |= {f"{self.prefix}hidden_norm.weight": (WIDTH,), **block_shapes(self.prefix, 2 * WIDTH)}
        self.save(self.config, shapes | self.extra_shapes, reduced=True)

    def define(self, target, states, embedded, depth):
        hidden = self.linear("fc", self.fc_input([states[tap] for tap in self.taps]))
        for _ in range(depth + 1):
            normed = self.norm(f"{self.prefix}hidden_norm", hidden)
            pair = torch.cat([self.norm(f"{self.prefix}input_layernorm", embedded[1 : len(hidden) + 1]), normed], -1)
            x = self.block(self.prefix, normed if self.norm_before_residual else hidden, pair)
            for prefix in self.later_blocks:
                x = self.block(prefix, x, self.norm(f"{prefix}input_layernorm", x))
            hidden = torch.cat([hidden, self.norm("norm", x[-1:]) if self.config.get("norm_output") else x[-1:]])
        return self.widened(self.linear("lm_head", self.norm("norm", x[-1])))

    def fc_input(self, tapped):
        return torch.cat(tapped, -1)


class Eagle3WithTaps(Eagle3):
    taps = (1, 4, 6)
    config = {**Eagle3.config, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 5]}}


class SpeculatorsEagle3(Eagle3):
    prefix, taps, norm_before_residual = "layers.0.", (0, 3, 5), True
    extra_shapes = {"embed_tokens.weight": (VOCAB, WIDTH)}
    config = {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": BLOCK,
        "norm_before_residual": True,
        "eagle_aux_hidden_state_layer_ids": [0, 3, 5],
        "target_hidden_size": None,
    }


class SpecForgeEagle31(Eagle3):
    """A norm on each tap, and on what the next draft reads."""

    extra_shapes = {f"fc_norm.{index}.weight": (WIDTH,) for index in range(3)}
    config = {**Eagle3.config, "fc_norm": True, "norm_output": True}

    def fc_input(self, tapped):
        return torch.cat([self.norm(f"fc_norm.{index}", each) for index, each in enumerate(tapped)], -1)


class DeepSpeculatorsEagle3(SpeculatorsEagle3):
    """One norm on all the taps, and two blocks with a window."""

    later_blocks, window = ("layers.1.",), 9
    extra_shapes = {"input_norm.weight": (3 * WIDTH,), **block_shapes("layers.1.")}
    layers = {**BLOCK, "num_hidden_layers": 2, "sliding_window": window, "layer_types": ["sliding_attention"] * 2}
    config = {**SpeculatorsEagle3.config, "transformer_layer_config": layers, "norm_before_fc": True}

    def fc_input(self, tapped):
        return self.norm("input_norm", torch.cat(tapped, -1))


class MultiLayer(Head):
    """DeepSeek's layout: the layers are numbered on from the target's."""

    prefixes = [f"model.layers.{TARGET_LAYERS + index}." for index in range(3)]

    def __init__(self, folder):
        super().__init__(folder, {"speculative_algorithm": "EAGLE", "enable_multi_layer_eagle": True})
        shapes = {f"{self.prefixes[0]}shared_head.head.weight": (len(DRAFT_IDS), WIDTH)}
        for prefix in self.prefixes:
            shapes |= {f"{prefix}eh_proj.weight": (WIDTH, 2 * WIDTH), **block_shapes(prefix)}
            shapes |= {f"{prefix}{name}.weight": (WIDTH,) for name in ("enorm", "hnorm", "shared_head.norm")}
        self.save({**BLOCK, "num_hidden_layers": TARGET_LAYERS, "num_nextn_predict_layers": 3}, shapes, reduced=True)

    def define(self, target, states, embedded, depth):
        hidden = states[-1]
        for ahead, prefix in enumerate(self.prefixes[: depth + 1], start=1):
            tokens = self.norm(f"{prefix}enorm", embedded[ahead : ahead + len(hidden)])
            x = self.linear(f"{prefix}eh_proj", torch.cat([tokens, self.norm(f"{prefix}hnorm", hidden)], -1))
            hidden = self.block(prefix, x, self.norm(f"{prefix}input_layernorm", x))
        normed = self.norm(f"{prefix}shared_head.norm", hidden[-1])
        return self.widened(self.linear(f"{self.prefixes[0]}shared_head.head", normed))


class DFlash(Head):
    """z-lab's layout."""

    size, mask_token, taps, shift = 6, VOCAB - 2, (2, 4, 5), 1
    layers = ((0, False), (0, False))  # each one's window, and whether it is causal
    extra_shapes, reduced = {}, False
    blocks = {**BLOCK, "model_type": "qwen3", "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    config = {
        **blocks,
        "architectures": ["DFlashDraftModel"],
        "block_size": size,
        "num_target_layers": TARGET_LAYERS,
        "dflash_config": {"mask_token_id": mask_token, "target_layer_ids": [1, 3, 4]},
    }

    def __init__(self, folder):
        super().__init__(folder, {"speculative_algorithm": "DFLASH"})
        shapes = {"fc.weight": (WIDTH, len(self.taps) * WIDTH), "norm.weight": (WIDTH,), "hidden_norm.weight": (WIDTH,)}
        for prefix in ("layers.0.", "layers.1."):
            shapes |= block_shapes(prefix) | {f"{prefix}self_attn.{name}_norm.weight": (HEAD_DIM,) for name in "qk"}
        self.save(self.config, shapes | self.extra_shapes, self.reduced)

    def block_logits(self, target, states, tokens, drafts):
        """Of all the drafts that follow `tokens`. `states` are the target's, for at least all but the last."""
        length, size = len(tokens) - 1, drafts + self.shift
        context = self.norm("hidden_norm", self.linear("fc", torch.cat([states[at][:length] for at in self.taps], -1)))
        ids, own = torch.tensor([tokens[-1]] + [self.mask_token] * (size - 1)), self.weights.get("embed_tokens.weight")
        x = target.model.embed_tokens(ids) if own is None else own[ids]
        keys = torch.arange(length + size)
        queries, angles = keys[length:, None], keys[:, None] * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        for index, (window, causal) in enumerate(self.layers):
            at = f"layers.{index}."
            both = torch.cat([context, self.norm(f"{at}input_layernorm", x)])
            q, k, v = (self.linear(f"{at}self_attn.{name}_proj", both).unflatten(1, (-1, HEAD_DIM)) for name in "qkv")
            q, k = self.norm(f"{at}self_attn.q_norm", q), self.norm(f"{at}self_attn.k_norm", k)
            turned = (torch.complex(*y.chunk(2, -1)) * torch.polar(torch.ones(()), angles[:, None]) for y in (q, k))
            q, k = (torch.cat([y.real, y.imag], -1) for y in turned)
            seen = keys <= (queries if causal else keys[-1:, None])
            if window:
                seen = seen & ((keys > queries - window) if causal else (keys >= length - window))
            heads_first = (y.transpose(0, 1) for y in (q[length:], k, v))
            mixed = torch.nn.functional.scaled_dot_product_attention(*heads_first, seen, enable_gqa=True)
            x = x + self.linear(f"{at}self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
            normed = self.norm(f"{at}post_attention_layernorm", x)
            gate, up = (self.linear(f"{at}mlp.{name}_proj", normed) for name in ("gate", "up"))
            x = x + self.linear(f"{at}mlp.down_proj", torch.nn.functional.silu(gate) * up)
        normed = self.norm("norm", x[self.shift :])
        if self.reduced:
            return torch.stack([self.widened(each) for each in self.linear("lm_head", normed)])
        return target.lm_head(normed)


class WindowedDFlash(DFlash):
    """z-lab's later heads, here with the default taps."""

    taps, layers = (2, 5), ((9, True), (0, False))
    blocks = {**DFlash.blocks, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
    config = {**blocks, "dflash_config": {"mask_token_id": DFlash.mask_token, "block_size": DFlash.size}}


class SpeculatorsDFlash(DFlash):
    taps, layers, shift, reduced = (0, 3, 6), ((9, False), (0, False)), 0, True
    extra_shapes = {"embed_tokens.weight": (VOCAB, WIDTH), "lm_head.weight": (len(DRAFT_IDS), WIDTH)}
    config = {
        "speculators_model_type": "dflash",
        "transformer_layer_config": WindowedDFlash.blocks,
        "block_size": DFlash.size,
        "mask_token_id": DFlash.mask_token,
        "aux_hidden_state_layer_ids": list(taps),
        "sliding_window_non_causal": True,
        "sample_from_anchor": True,
    }


ALL_HEADS = [
    Eagle,
    SpeculatorsEagle,
    Eagle3,
    Eagle3WithTaps,
    SpeculatorsEagle3,
    SpecForgeEagle31,
    DeepSpeculatorsEagle3,
    MultiLayer,
]
DRAFTERS = ["EAGLE", "EAGLE3", "multi-layer", "DFLASH", "STANDALONE", "NGRAM"]


def drafter_settings(name, folder):
    """Settings for one of DRAFTERS, whose checkpoint is written to `folder`."""
    if name == "NGRAM":
        return {"speculative_algorithm": name}
    if name == "STANDALONE":  # a vocabulary padded further than the target's, as in the Qwen family
        model = tiny_model(folder, "Qwen3", seed=5, hidden_size=32, num_hidden_layers=1, vocab_size=VOCAB + 5)
        return {"speculative_algorithm": name, "speculative_draft_model_path": str(model)}
    return {"EAGLE": Eagle, "EAGLE3": Eagle3, "multi-layer": MultiLayer, "DFLASH": DFlash}[name](folder).flags


def tiny_target(folder):
    return tiny_model(folder, num_hidden_layers=TARGET_LAYERS)

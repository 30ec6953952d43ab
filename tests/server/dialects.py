"""Small chat templates in each family's manner, and a tokenizer that has their markers."""

import json

from engine.settings import ModelSettings
from server.model import ServedModel
from tests.checkpoints import byte_tokenizer

# The first three are the tiny checkpoints' own.
SPECIAL = ["<eos>", "<a>", "<b>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_tag|>"]
ADDED = ["<turn>", "<tool_call>", "</tool_call>", "<think>", "</think>"]
ID = {token: 256 + index for index, token in enumerate(SPECIAL + ADDED)}


def template(call, before="", between="", after="", prompt="", check=""):
    return (
        "{% if tools %}<a>tools {{ tools | tojson }}<b>{% endif %}"
        "{% for m in messages %}" + check + "<turn>{{ m.role }}: {{ m.content }}"
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}{% set f = c.function %}"
        "{% if not loop.first %}" + between + "{% endif %}" + call + "{% endfor %}" + after + "{% endif %}"
        "<b>{% endfor %}{% if add_generation_prompt %}<turn>assistant: " + prompt + "{% endif %}"
    )


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


_HERMES_CALL = "<tool_call>\n{{ f | tojson }}\n</tool_call>"
_SHORT_IDS = refusing("m.role == 'tool' and m.tool_call_id | length != 9")
TEMPLATES = {
    "plain": "{% for m in messages %}<turn>{{ m.role }}: {{ m.content | trim }}<b>{% endfor %}<turn>assistant: ",
    "hermes": template(_HERMES_CALL),
    "may think": template(_HERMES_CALL, prompt="{% if enable_thinking is false %}<think></think> {% endif %}"),
    "must think": template(_HERMES_CALL, prompt="<think>\n"),
    "llama": template(
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        check=refusing("m.tool_calls | length > 1"),
    ),
    "mistral": template("{{ f | tojson }}", "[TOOL_CALLS][", ", ", "]", check=_SHORT_IDS),
    "mistral spaced": template("{{ f | tojson }}", "[TOOL_CALLS] [", ", ", "]", check=_SHORT_IDS),
    "mistral named": template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", prompt="[THINK]"),
    "unknown": template("<function={{ f.name }}>{{ f.arguments.values() | join }}</function>"),
}


def write_text_files(folder, source, special=()):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(ADDED)
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": source}))
    return folder


def served_model(folder, source, special=(), **settings):
    """The front end's view of a model. It has no weights."""
    source = TEMPLATES.get(str(source), source)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    size = 256 + len(ID) + len(special)
    config = {"architectures": ["LlamaForCausalLM"], "vocab_size": size, "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config | shape))
    return ServedModel(ModelSettings(**settings), write_text_files(folder, source, special))


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}

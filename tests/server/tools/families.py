"""A short chat template in the manner of each family whose calls are not plain JSON in the template's own writing."""

from server.tools import formats
from tests.server.dialects import refusing, served_model, template

SPECIAL = [
    *("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"),
    *("<|tool_call|>", "<|/tool_call|>", "<|tool|>", "<|/tool|>", "<arg_key>", "</arg_value>", "</minimax:tool_call>"),
    *("｜DSML｜", "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"),
    *formats.DEEPSEEK_V3.reserved,
    *formats.KIMI.reserved,
]


def _members(member, value="v if v is string else v | tojson", between=""):
    joint = "{% if not loop.last %}" + between + "{% endif %}{{ '' }}"
    return (
        "{{ '' }}{% for k, v in f.arguments.items() %}"
        + member % ("{{ k }}", "{{ " + value + " }}")
        + joint
        + "{% endfor %}"
    )


def _without_calls(tools):
    return tools + "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}<b>{% endfor %}<turn>assistant: "


_QWEN_VALUE = "v | tojson if v is mapping or (v is sequence and v is not string) else v | string"
_GEMMA = """
{%- macro value(v) -%}
  {%- if v is string %}<|"|>{{ v }}<|"|>
  {%- elif v is mapping %}{{ '{' }}
    {%- for k, x in v | dictsort %}{{ ',' * (not loop.first) }}{{ k }}:{{ value(x) }}{% endfor %}}
  {%- elif v is sequence %}[{% for x in v %}{{ ',' * (not loop.first) }}{{ value(x) }}{% endfor %}]
  {%- else %}{{ v | tojson }}{% endif -%}
{%- endmacro -%}
{% if tools %}<a>{{ tools | tojson }}<b>{% endif %}
{%- for m in messages if m.role != 'tool' %}<turn>{{ m.role }}:
  {%- if m.reasoning_content %}<|channel>thought
{{ m.reasoning_content }}<channel|>{% endif %}
  {%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>
  {%- endfor %}
  {%- for r in messages if m.tool_calls and r.role == 'tool' %}<|tool_response>{{ r.content }}{% endfor %}
  {{- m.content }}<b>
{%- endfor %}<turn>assistant:"""
_HARMONY = (
    """
{%- for t in tools or [] %}{{ t.function.description + t.function.parameters | tojson }}{% endfor %}
{{- reasoning_effort }}
{%- set last = namespace() %}
{%- for m in messages %}<|start|>
  {%- if m.tool_calls %}"""
    + refusing("m.content and m.thinking")
    + """
    {%- set last.f = m.tool_calls[0].function %}
    {%- if m.thinking %}assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>{% endif -%}
    assistant to=functions.{{ last.f.name }}<|channel|>commentary json<|message|>{{ last.f.arguments | tojson }}<|call|>
  {%- elif m.role == 'tool' %}functions.{{ last.f.name }}<|message|>{{ m.content }}<|end|>
  {%- elif m.role == 'assistant' %}assistant<|channel|>final<|message|>{{ m.content }}<|end|>
  {%- else %}{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}<|start|>assistant"""
)
_OUTPUTS = "{% if m.role == 'tool' %}<｜tool▁outputs▁begin｜>{% endif %}"
_FENCED = (
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ f.arguments + '' }}\n```<｜tool▁call▁end｜>"
)


def _deepseek(call, between="", before="<｜tool▁calls▁begin｜>"):
    """It shows no tools, and takes arguments only as text."""
    return template(call, before, between, "<｜tool▁calls▁end｜>", check=_OUTPUTS).partition("{% endif %}")[2]


_GRANITE = "{% if tools %}<|start_of_role|>tools<b>{{ tools | tojson }}{% endif %}"
FAMILIES = {
    "qwen coder": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _members("<parameter=%s>\n%s\n</parameter>\n", _QWEN_VALUE)
        + "</function>\n</tool_call>"
    ),
    "glm": template(
        "<tool_call>{{ f.name }}\n" + _members("<arg_key>%s</arg_key>\n<arg_value>%s</arg_value>\n") + "</tool_call>",
        prompt=r"{{ '\n<think></think>' if enable_thinking is false }}",
    ),
    "glm unspaced": template(
        "<tool_call>{{ f.name }}" + _members("<arg_key>%s</arg_key><arg_value>%s</arg_value>") + "</tool_call>"
    ),
    "minimax": template(
        '<invoke name="{{ f.name }}">\n' + _members('<parameter name="%s">%s</parameter>\n') + "</invoke>\n",
        "<minimax:tool_call>\n",
        after="</minimax:tool_call>",
        prompt="<think>\n",
    ),
    "olmo": template(
        "{{ f.name }}(" + _members("%s=%s", "v | tojson", ", ") + ")",
        "<function_calls>",
        "{{ '\n' }}",
        "</function_calls>",
    ),
    "gemma": _GEMMA,
    "harmony": _HARMONY,
    "granite": _without_calls(_GRANITE + "{% if thinking %}Use <think></think><response></response>.{% endif %}"),
    "granite prose": _without_calls(_GRANITE + "{% if thinking %}Say 'Here is my thought process:'.{% endif %}"),
    "smollm": _without_calls('{% if tools %}{{ tools | tojson }} Write <tool_call>\n{"name": ...}{% endif %}'),
    "phi": _without_calls("{% if messages[0].tools %}<|tool|>{{ messages[0].tools }}<|/tool|>{% endif %}"),
    "phi prompted": template("{{ f | tojson }}", "functools[", ", ", "]"),
    "nemotron": template("{{ f | tojson }}", "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    "deepseek v3": _deepseek(_FENCED, "{{ '\n' }}"),
    "deepseek r1": _deepseek(_FENCED, "{{ '\n' }}", "{{ '<｜tool▁calls▁begin｜>' if loop.index0 < 3 }}"),  # only once
    "deepseek v3.1": _deepseek("<｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}<｜tool▁call▁end｜>"),
    "deepseek v3.2": None,
    "kimi": template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
        check="{% if m.role == 'tool' %}({{ m.tool_call_id }}){% endif %}",
    ),
}


def family_model(folder, name, **settings):
    return served_model(folder, FAMILIES[name], SPECIAL, **settings)

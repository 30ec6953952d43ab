"""What some models are to be shown, where their checkpoints leave it out. It is a part of the table of formats.

The headings and markup are those that each model was trained on. The instructions are in our own words.
"""

from typing import NamedTuple


class ToolPrompt(NamedTuple):
    """It follows the system prompt. `each` may hold {name}, {description}, {parameters}, or the whole {function}."""

    before: str
    each: str
    after: str


# DeepSeek publishes none for V3 and R1.
DEEPSEEK_V3_TOOLS = ToolPrompt(
    "## Tools\n\nYou have these functions:\n",
    "\n```json\n{function}\n```\n",
    "\nTo call a function, write its name and arguments in this format:\n"
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>function_name\n"
    '```json\n{"argument_name": "value"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
)
DEEPSEEK_V31_TOOLS = ToolPrompt(
    "## Tools\nYou can use these tools:\n",
    "\n### {name}\nDescription: {description}\n\nParameters: {parameters}\n",
    """
Write a call in exactly this format:
<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments<｜tool▁call▁end｜>\
{additional_tool_calls}<｜tool▁calls▁end｜>

`tool_call_name` is one of the names above, and `tool_call_arguments` is JSON that fits its parameters. \
Put nothing between one call and the next.""",
)
# V3.2 comes with a Python encoder in place of a template. These two write its format.
DEEPSEEK_V32_TOOLS = ToolPrompt(
    """## Tools

To call tools, put a block of this form in your reply:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

Write a string bare, with string="true". Write any other value as JSON, with string="false". \
The results come back in <function_results>.

These JSON schemas describe the tools:
<functions>
""",
    "{function}\n",
    "</functions>\n",
)
DEEPSEEK_V32_TEMPLATE = r"""
{%- set thinks = thinking | default(enable_thinking | default(false)) %}
{%- set last = namespace(question=-1) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor %}
{{- '<｜begin▁of▁sentence｜>' }}
{%- for message in messages %}
  {%- set is_current = thinks and loop.index0 >= last.question %}
  {%- set opening = '<think>' if is_current else '</think>' %}
  {%- set is_answered = add_generation_prompt or not loop.last %}
  {%- if message.role == 'system' and loop.first %}
    {{- message.content }}
  {%- elif message.role == 'user' %}
    {{- '<｜User｜>' + message.content + ('<｜Assistant｜>' + opening if is_answered else '') }}
  {%- elif message.role == 'assistant' %}
    {{- (message.reasoning_content | default('') + '</think>' if is_current else '') + message.content }}
    {%- for call in message.tool_calls %}
      {{- '\n\n<｜DSML｜function_calls>' if loop.first }}
      {{- '\n<｜DSML｜invoke name="' + call.function.name + '">\n' }}
      {%- for key, value in call.function.arguments.items() %}
        {{- '' if loop.first else '\n' }}
        {{- '<｜DSML｜parameter name="' + key + '" string="' }}
        {{- 'true">' + value if value is string else 'false">' + value | tojson }}
        {{- '</｜DSML｜parameter>' }}
      {%- endfor %}
      {{- '\n</｜DSML｜invoke>' }}
      {{- '\n</｜DSML｜function_calls>' if loop.last }}
    {%- endfor %}
    {{- '<｜end▁of▁sentence｜>' }}
  {%- elif message.role == 'tool' %}
    {{- '\n\n<function_results>' if loop.first or loop.previtem.role != 'tool' }}
    {{- '\n<result>' + message.content + '</result>' }}
    {%- if loop.last or loop.nextitem.role != 'tool' %}
      {{- '\n</function_results>' + ('\n\n' + opening if is_answered else '') }}
    {%- endif %}
  {%- endif %}
{%- endfor %}"""

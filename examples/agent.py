"""An agent with two tools: python examples/agent.py [MODEL] [QUESTION]"""

import json
import sys

from baton import LLM

STOCK = {"apples": 1287, "pears": 342}


def count_stock(fruit: str) -> int | str:
    """How many of a fruit are in stock."""
    return STOCK.get(fruit.lower(), f"unknown fruit; there are {', '.join(STOCK)}")


def multiply(a: float, b: float) -> float:
    """The product of two numbers."""
    return a * b


def described(function, **types):
    properties = {name: {"type": kind} for name, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": [*types], "additionalProperties": False}
    about = {"name": function.__name__, "description": function.__doc__, "parameters": parameters, "strict": True}
    return {"type": "function", "function": about}


FUNCTIONS = {"count_stock": count_stock, "multiply": multiply}
TOOLS = [described(count_stock, fruit="string"), described(multiply, a="number", b="number")]

model = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-4.0-350m"
messages = [{"role": "user", "content": sys.argv[2] if len(sys.argv) > 2 else "How many apples are in stock?"}]

with LLM(model) as llm:
    for _ in range(8):
        reply = llm.chat(messages, tools=TOOLS, temperature=0, max_tokens=200)
        messages.append(reply.message)
        if reply.finish_reason != "tool_calls":
            break
        for call in reply.tool_calls:
            result = FUNCTIONS[call.name](**json.loads(call.arguments))
            print(f"{call.name}({call.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
print(reply.text)

"""The task that every client is given."""

import json

from pydantic import BaseModel

from tests.server.apis import WEATHER

MODEL, QUESTION = "granite", "What is the temperature in Paris?"
ASK, TOOL = {"role": "user", "content": QUESTION}, {"type": "function", "function": WEATHER}


class Report(BaseModel):
    city: str
    celsius: int


EXPECTED = Report(city="Paris", celsius=17)  # only the tool knows the number


def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"It is 17 degrees Celsius in {city}."


def result_of(arguments):
    return get_weather(**json.loads(arguments))

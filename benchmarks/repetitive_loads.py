"""Two loads on which a model says much that it has said before: RL's rollouts, and an agent's edit loop."""

import random
from collections.abc import Callable
from typing import NamedTuple

GROUP = 8  # rollouts of one prompt

_NAMES = "Amara", "Bjorn", "Chiyo", "Dmitri", "Esme", "Farid", "Greta", "Hugo", "Ines", "Jonas", "Kavya", "Luis"
_PROBLEMS = (
    "{name} buys {a} boxes of {b} pencils and gives {c} pencils away. How many pencils are left?",
    "A train runs at {c} km/h for {a} hours, and then at {d} km/h for {b} hours. How far does it go?",
    "{name} earns ${c} an hour and works {a} hours a day. After {b} days, ${d} goes on rent. How much remains?",
    "A garden is {c} m long and {b} m wide. Fencing costs ${a} a metre. What does it cost to fence it?",
    "Solve {a}x + {c} = {b}x + {d} for x.",
    "A bag holds {a} red, {b} blue and {c} white beads. What is the chance of drawing one that is not white?",
    "A coat costs ${d}. Its price falls by {c}%, and {name} has a coupon for ${a}. What does {name} pay?",
    "{name} scored {c}, {d} and {a}{b} in three tests. What must the fourth score be for a mean of 70?",
    "A tank holds {d} litres. One pipe adds {b} litres a minute and another {a}. How long does it take to fill?",
    "{name} is {a} times as old as a nephew. Together they are {d} years old. How old will each be in {b} years?",
    "A baker makes {d} rolls, sells {c} and packs the rest in bags of {a}. How many full bags are there?",
    "What is the sum of all the multiples of {a} between {c} and {d}?",
)


def word_problem(number: int) -> str:
    """Twelve kinds take turns, with other names and numbers each time."""
    rng = random.Random(number)
    a, b = rng.sample(range(3, 10), 2)
    values = {"name": rng.choice(_NAMES), "a": a, "b": b, "c": rng.randint(11, 39), "d": rng.randint(50, 99)}
    return _PROBLEMS[number % len(_PROBLEMS)].format(**values) + " Reason step by step, then give the final answer."


class Session(NamedTuple):
    file: str
    edits: tuple[str, ...]

    def play(self, answer: Callable[[list[dict[str, str]]], str]) -> None:
        """Each turn sends the whole conversation, with the model's own earlier replies."""
        messages: list[dict[str, str]] = []
        for edit in self.edits:
            opening = "" if messages else f"Here is my file.\n\n```\n{self.file}```\n\n"
            messages.append({"role": "user", "content": f"{opening}{edit} Reply with the whole updated file."})
            messages.append({"role": "assistant", "content": answer(messages)})


SESSIONS = (
    Session(
        """class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]

    def total(self):
        return sum(self.items.values())
""",
        (
            "Make remove raise a ValueError if there are too few.",
            "Rename items to stock.",
            "Add a method that returns the names in order.",
            "Add a docstring to each method.",
        ),
    ),
    Session(
        """async function loadUser(id) {
  const response = await fetch("/api/users/" + id);
  const user = await response.json();
  document.getElementById("name").textContent = user.name;
  document.getElementById("email").textContent = user.email;
}

document.getElementById("load").addEventListener("click", () => {
  loadUser(document.getElementById("user-id").value);
});
""",
        (
            "Throw an error if the response is not ok.",
            "Show the user's phone too.",
            "Catch errors and log them to the console.",
            "Rename loadUser to showUser.",
        ),
    ),
    Session(
        """import csv
import sys


def read_scores(path):
    with open(path) as file:
        return [(row["name"], float(row["score"])) for row in csv.DictReader(file)]


def main():
    scores = read_scores(sys.argv[1])
    mean = sum(score for _, score in scores) / len(scores)
    print("mean:", mean)


if __name__ == "__main__":
    main()
""",
        (
            "Print the highest score too.",
            "Print a message and return if there are no scores.",
            "Add type hints.",
            "Use argparse instead of sys.argv.",
        ),
    ),
    Session(
        """services:
  web:
    image: shop/web:1.4
    ports:
      - "8080:80"
    environment:
      DATABASE_URL: postgres://db:5432/shop
      LOG_LEVEL: info
    depends_on:
      - db
  db:
    image: postgres:15
    volumes:
      - data:/var/lib/postgresql/data
volumes:
  data:
""",
        (
            "Change the log level to debug.",
            "Add a redis service.",
            "Make every service restart always.",
            "Upgrade postgres to 16.",
        ),
    ),
    Session(
        """#include <stdio.h>

int count_words(const char *text) {
    int words = 0, inside = 0;
    for (; *text; text++) {
        if (*text == ' ') {
            inside = 0;
        } else if (!inside) {
            inside = 1;
            words++;
        }
    }
    return words;
}

int main(int argc, char **argv) {
    printf("%d\\n", count_words(argv[1]));
    return 0;
}
""",
        (
            "Treat tabs as spaces too.",
            "Return 1 from main if there is no argument.",
            "Rename inside to in_word.",
            "Add a comment above each function.",
        ),
    ),
    Session(
        """from flask import Flask, jsonify, request

app = Flask(__name__)
notes = []


@app.route("/notes", methods=["GET"])
def list_notes():
    return jsonify(notes)


@app.route("/notes", methods=["POST"])
def add_note():
    notes.append({"id": len(notes), "text": request.json["text"]})
    return jsonify(notes[-1]), 201
""",
        (
            "Add a route that gets one note by its id.",
            "Return 400 if the text is missing.",
            "Add a route that deletes a note.",
            "Move every route under /api.",
        ),
    ),
)

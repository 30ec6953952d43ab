"""Scores a model in two ways, by what it writes and by what it finds likeliest: python examples/evaluate.py [MODEL]"""

import sys

from baton import LLM

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}
answers = list(CAPITALS.values())

with LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    questions = [[{"role": "user", "content": f"What is the capital of {country}?"}] for country in CAPITALS]
    replies = llm.chat(questions, temperature=0, max_tokens=16)
    written = sum(answer in reply.text for answer, reply in zip(answers, replies, strict=True))

    likeliest = 0
    for country, answer in CAPITALS.items():
        sentences = [f"The capital of {country} is {city}." for city in answers]
        scores = [sum(each.prompt_logprobs) for each in llm.generate(sentences, max_tokens=0, prompt_logprobs=True)]
        likeliest += answers[scores.index(max(scores))] == answer

print(f"written: {written} of {len(answers)}")
print(f"likeliest: {likeliest} of {len(answers)}")

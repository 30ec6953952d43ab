"""Structured output through a real fleet."""

import json
import re
from typing import Literal

import httpx
import jsonschema
import pytest
from pydantic import BaseModel, Field

from engine.grammar.compiler import CACHE_BYTES, MOST_KEEPERS
from engine.grammar.keeper import PROCESS_BYTES
from tests.checkpoints import EOS, edit_config, tiny_model
from tests.engine.grammar.support import PROSE
from tests.fleet import SMALL_MODEL, Fleet
from tests.processes import alive, named, wait_until
from tests.server.streams import all_events

CHAT, COMPLETIONS, NATIVE = "/v1/chat/completions", "/v1/completions", "/generate"
MESSAGES = [{"role": "user", "content": "Describe Ann, who is 31 and has a cat, in JSON."}]
COUNT = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 9}}, "required": ["n"]}
UNIQUE = {"type": "array", "uniqueItems": True}


class Pet(BaseModel):
    species: Literal["cat", "dog"]


class Person(BaseModel):
    name: str = Field(max_length=12)
    age: int = Field(ge=0, le=120)
    pet: Pet | None


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}


def test_parse_gives_the_model_streamed_or_not(client):
    request = {"model": SMALL_MODEL, "messages": MESSAGES, "response_format": Person, "seed": 1, "max_tokens": 100}
    whole = client.chat.completions.parse(**request, n=2)
    assert [type(choice.message.parsed) for choice in whole.choices] == [Person, Person]
    with client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole.choices[0].message.parsed


def test_a_schema_that_does_not_mention_other_properties_gets_none(client):
    """Given the chance, the model adds more until it reaches the limit."""
    schema = {"properties": {"name": {"maxLength": 9}, "age": {"type": "integer"}}, "required": ["name", "age"]}
    reply = client.chat.completions.create(
        model=SMALL_MODEL, messages=MESSAGES, response_format=schema_format(schema), temperature=0, max_tokens=60
    )
    assert json.loads(reply.choices[0].message.content) == {"name": "Ann", "age": 31}


def test_json_object(client):
    reply = client.chat.completions.create(
        model=SMALL_MODEL, messages=MESSAGES, response_format={"type": "json_object"}, temperature=0, max_tokens=200
    )
    assert reply.choices[0].finish_reason == "stop"
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize("constraint", [{"regex": r"\d{3}-é"}, {"ebnf": 'root ::= [0-9]{3} "-é"'}])
def test_a_finished_text_ends_even_under_ignore_eos(fleet, constraint):
    (choice,) = fleet.post(COMPLETIONS, {"prompt": "Hi", "ignore_eos": True, **constraint}).json()["choices"]
    assert choice["finish_reason"] == "stop"
    assert re.fullmatch(r"\d{3}-é", choice["text"])


def test_structural_tags_in_both_forms_and_a_batch_of_different_grammars(fleet):
    tag = {"type": "tag", "begin": "<n>", "content": {"type": "json_schema", "json_schema": COUNT}, "end": "</n>"}
    older = {"structures": [{"begin": "<n>", "schema": COUNT, "end": "</n>"}], "triggers": ["<n"], "at_least_one": True}
    samplings = [{"json_schema": json.dumps(COUNT)}, {"structural_tag": json.dumps({"format": tag})}]
    bare, tagged = fleet.generate(text=["Count:"] * 2, sampling_params=samplings)
    body = {"messages": MESSAGES, "stop": "</n>", "no_stop_trim": True}
    chat = fleet.post(CHAT, body | {"response_format": {"type": "structural_tag", **older}}).json()
    jsonschema.validate(json.loads(bare["text"]), COUNT)
    for text in (tagged["text"], chat["choices"][0]["message"]["content"]):
        jsonschema.validate(json.loads(re.fullmatch("<n>(.*)</n>", text, re.DOTALL)[1]), COUNT)


def test_the_bias_cannot_force_a_control_token_into_a_string(fleet):
    schema = json.dumps({"type": "string", "minLength": 20})
    sampling = {"json_schema": schema, "logit_bias": {"0": 100, "1": 100, "2": 100}, "max_new_tokens": 4}
    ids = all_events(fleet, NATIVE, text="Say", sampling_params=sampling)[-1]["output_ids"]
    assert min(ids[:2]) > 2


@pytest.mark.slow
def test_a_model_without_eos_ends_on_the_requests_stop_tokens(tmp_path):
    model = edit_config(tiny_model(tmp_path), eos_token_id=None)
    (model / "generation_config.json").unlink()
    (model / "tokenizer_config.json").write_text("{}")
    with Fleet(model, "--prefill-workers", 0, "--max-total-tokens", 1024) as fleet:
        refused = fleet.post(NATIVE, {"text": "a", "sampling_params": {"regex": "yes"}})
        reply = fleet.generate(text="a", sampling_params={"regex": "yes", "stop_token_ids": [EOS]})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "regex")
    assert (reply["text"], reply["meta_info"]["finish_reason"]["matched"]) == ("yes", EOS)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        (CHAT, {"response_format": schema_format(UNIQUE), "n": 2}, "response_format", "uniqueItems at #"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "required"),
        (CHAT, {"response_format": {"json_schema": {"schema": COUNT}}}, "response_format.json_schema", "type"),
        (CHAT, {"response_format": {"type": "structural_tag"}}, "response_format", "format"),
        (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "response_format", "regex cannot both"),
        (COMPLETIONS, {"ebnf": "a\0"}, "ebnf", "NUL"),
        (COMPLETIONS, {"regex": "a", "min_tokens": 2}, "regex", "minimum"),
        (COMPLETIONS, {"ebnf": "root ::="}, "ebnf", "EBNF"),
        (COMPLETIONS, {"ebnf": "a" * (2**20 + 1)}, "ebnf", "limit"),
        (NATIVE, {"sampling_params": {"json_schema": "{"}}, "json_schema", "not valid JSON"),
        (NATIVE, {"sampling_params": {"structural_tag": "[]"}}, "structural_tag", "object"),
        (
            NATIVE,
            {"text": ["a", "b"], "sampling_params": [{"ebnf": 'root ::= "a"'}, {"regex": "("}]},
            "regex",
            "missing",
        ),
    ],
)
def test_a_refusal_is_a_400_that_names_the_field(fleet, path, fields, param, words, stream):
    prompt = {CHAT: {"messages": MESSAGES}, COMPLETIONS: {"prompt": "Hi"}, NATIVE: {"text": "Hi"}}[path]
    response = fleet.post(path, prompt | fields | {"stream": stream})
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["param"] == param
    assert words in error["message"]
    fleet.wait_until(lambda: not any(each["running"] or each["queued"] for each in fleet.workers()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [(PROSE.replace("[0-9]+ | ", ""), "too slow to match"), ('root ::= "a" x\nx ::= x "b"', "dead end")],
    ids=["slow", "dead end"],
)
def test_a_grammar_that_fails_in_mid_reply_gets_a_400_and_costs_no_worker(fleet, source, words):
    """Clients retry a 503."""
    failovers = fleet.metric("baton_failovers_total")
    response = fleet.post(COMPLETIONS, {"prompt": "Tell a story.", "max_tokens": 60, "seed": 1, "ebnf": source})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "ebnf")
    assert words in response.text and re.search(f"the grammar of request .* failed: .*{words}", fleet.log())
    assert fleet.metric("baton_failovers_total") == failovers


@pytest.mark.slow
def test_a_reply_outlives_both_processes_of_its_grammar(fleet):
    body = {"prompt": "Tell a story.", "max_tokens": 300, "seed": 1, "ebnf": 'root ::= [a-z ]{5000} "."', "logprobs": 0}
    expected, failures = fleet.post(COMPLETIONS, body).json()["choices"][0], fleet.log().count("have died")
    with httpx.stream("POST", fleet.url + COMPLETIONS, json=body | {"stream": True}, timeout=120) as response:
        chunks = []
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunks.append(json.loads(line[6:])["choices"][0])
                for name in ("ebnf keeper", "ebnf parsers") if len(chunks) == 3 else ():
                    for each in named(name, fleet.processes()):
                        each.kill()
    assert "".join(each["text"] for each in chunks) == expected["text"]
    logprobs = [value for each in chunks if each["logprobs"] for value in each["logprobs"]["token_logprobs"]]
    assert logprobs == expected["logprobs"]["token_logprobs"] and fleet.log().count("have died") == failures + 1


@pytest.mark.slow
def test_more_ebnf_grammars_than_a_worker_holds_are_served_and_only_the_cache_stays(tiny):
    texts = [f"{at:04}" for at in range(MOST_KEEPERS + 30)]
    with Fleet(tiny, "--prefill-workers", 0, "--max-total-tokens", 1024, "--max-running-requests", 2) as fleet:
        samplings = [{"ebnf": f'root ::= "{text}"'} for text in texts]
        assert [each["text"] for each in fleet.generate(text=["a"] * len(texts), sampling_params=samplings)] == texts
        fleet.wait_until(lambda: 0 < len(named("ebnf keeper", fleet.processes())) <= CACHE_BYTES // PROCESS_BYTES)
        left = fleet.processes()
    wait_until(lambda: not any(map(alive, left)))


@pytest.mark.slow
def test_a_long_count_is_enforced_for_every_request(fleet):
    sampling = {"regex": ".{1,2000}", "max_new_tokens": 250, "logit_bias": {"2": -100, "198": 100}}  # EOS and newline
    for reply in fleet.generate(text=["A story:", "A poem:"], sampling_params=sampling):
        assert reply["meta_info"]["completion_tokens"] == 250 and "\n" not in reply["text"]

"""TRL's own trainers, on a tiny checkpoint, against a real server that has keys."""

import os
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from tests.checkpoints import EOS
from tests.fleet import Fleet

pytestmark = pytest.mark.slow

API_KEY, ADMIN_KEY = "for-clients-0123456789", "for-admins-0123456789"
GAP = "sampling/sampling_logp_difference/mean"
NEAR = 0.03  # several times what bf16 arithmetic leaves, and far less than a step moves logprobs


@pytest.fixture(scope="module")
def server(tiny):
    flags = ("--prefill-workers", 0, "--enable-lora", "--api-key", API_KEY, "--admin-api-key", ADMIN_KEY)
    with Fleet(tiny, *flags, key=ADMIN_KEY) as fleet:
        yield fleet


@pytest.fixture
def make(server, tiny, tmp_path):
    """Makes trainers that keep their `rollouts`. TRL is imported here, so that the quick tests do not wait for it."""
    import trl
    from datasets import Dataset

    from baton.trl import RoundedWeights, patch_trl

    def evens(completion_ids, **columns):
        return [float(sum(id % 2 == 0 for id in ids)) for ids in completion_ids]

    def make(kind="GRPO", lora=None, key=ADMIN_KEY, **changes):
        patch_trl(key)
        settings = {
            "use_vllm": True,
            "vllm_mode": "server",
            "vllm_server_base_url": server.url,
            "vllm_server_timeout": 60,
            "use_cpu": True,
            "bf16": False,
            "model_init_kwargs": {"dtype": "float32"},
            "pad_to_multiple_of": None,
            "per_device_train_batch_size": 8,
            "num_generations": 4,
            "max_completion_length": 6,
            "max_steps": 2,
            "learning_rate": 1.5e-2,
            "lr_scheduler_type": "constant",
            "logging_steps": 1,
            "save_steps": 1,
        }
        config = getattr(trl, f"{kind}Config")(str(tmp_path), report_to="none", **settings | changes)
        prompts = Dataset.from_dict({"prompt": ["the same"] * 8})
        trainer = getattr(trl, f"{kind}Trainer")(str(tiny), evens, config, prompts, peft_config=lora)
        if not lora:
            trainer.add_callback(RoundedWeights())
        trainer.rollouts, generate = [], trainer.vllm_generation.generate

        def noting(**request):
            trainer.rollouts.append(generate(**request))
            return trainer.rollouts[-1]

        trainer.vllm_generation.generate = noting
        return trainer

    assert server.post("/update_weights_from_disk", {"model_path": str(tiny), "weight_version": "launch"}).is_success
    with one_thread(), mock.patch.dict(os.environ):
        yield make


@contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def gaps(trainer):
    return [logs[GAP] for logs in trainer.state.log_history if GAP in logs]


def scores(server, **fields):
    body = {"prompt": list(range(40, 60)), "max_tokens": 0, "echo": True, "logprobs": 0} | fields
    return torch.tensor(server.post("/v1/completions", body).json()["choices"][0]["logprobs"]["token_logprobs"][1:])


def own_scores(model):
    ids = torch.arange(40, 60)
    with torch.no_grad():
        return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])[:, 0]


def version(server):
    return server.get("/get_weight_version").json()["weight_version"]


def test_the_weights_arrive_and_runs_agree_even_from_a_checkpoint(make, server, tmp_path):
    launched, first = scores(server), trained(make())
    assert version(server) == "trl-2" and len(gaps(first)) == 2 and max(gaps(first)) < NEAR

    first.vllm_generation.sync_weights()
    sent = scores(server)
    first.save_model(str(tmp_path / "saved"))
    assert server.post("/update_weights_from_disk", {"model_path": str(tmp_path / "saved")}).is_success
    assert torch.equal(sent, scores(server)) and (sent - launched).abs().mean() > 10 * NEAR

    resumed = trained(make(), resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert resumed.rollouts == first.rollouts[1:]
    assert all(map(torch.equal, resumed.model.parameters(), first.model.parameters()))
    assert trained(make()).rollouts == first.rollouts


def test_a_repeated_prompt_gets_new_samples_even_with_a_fixed_seed(make):
    runs = [trained(make(learning_rate=0, generation_kwargs={"seed": seed})) for seed in (1, 2)]
    samples = [tuple(ids) for run in runs for step in run.rollouts for ids in step[1]]
    assert len(set(samples)) == len(samples) == 32


@pytest.mark.parametrize("top_k", [0, 8], ids=["completions", "tokens"])
def test_replies_without_a_limit_run_to_the_end_of_the_context(make, server, top_k):
    generation = make(
        max_completion_length=None, top_k=top_k, generation_kwargs={"logit_bias": {65: 100}}
    ).vllm_generation
    context = server.get("/v1/models").json()["data"][0]["max_model_len"]
    assert generation.generate(prompts=[[1] * (context - 40)], images=[[]], num_generations=1)[1] == [[65] * 40]


@pytest.mark.parametrize("path", ["/", "/v1"])
def test_a_base_url_may_end_as_an_openai_clients_does(make, server, path, monkeypatch):
    monkeypatch.setattr("trl.generation.vllm_client.time", mock.Mock(**{"sleep.side_effect": TimeoutError}))
    make(vllm_server_base_url=server.url + path).vllm_generation.sync_weights()
    assert version(server) == "trl-1"


@pytest.mark.parametrize(
    "sampling",
    [{"top_k": 100, "top_p": 0.5, "temperature": 0.7}, {"top_k": 8, "vllm_structured_outputs_regex": "[a-z]{3}"}],
    ids=["top_p", "regex"],
)
def test_the_trainer_scores_within_the_masks(make, sampling):
    trainer = trained(make(**sampling))
    assert max(gaps(trainer)) < NEAR
    _, completions, _, _, masks = trainer.rollouts[-1]
    for ids, own in zip(completions, masks, strict=True):
        assert all(id in mask for id, mask in zip(ids, own, strict=True))
        if "top_p" not in sampling:
            assert re.fullmatch("[a-z]{3}", trainer.processing_class.decode(ids[:-1])) and own[-1] == [EOS]


@pytest.mark.parametrize("use_dora", [False, True], ids=["as an adapter", "merged"])
def test_a_peft_model_arrives(make, server, use_dora):
    from peft import LoraConfig

    lora = LoraConfig(r=4, lora_alpha=32, target_modules="all-linear", use_dora=use_dora)
    launched, trainer = scores(server), trained(make(lora=lora, top_k=50))
    trainer.vllm_generation.sync_weights()
    names = [each["id"] for each in server.get("/v1/models").json()["data"]]
    name = trainer.vllm_generation.vllm_client.model
    if use_dora:
        assert (version(server), name) == ("trl-3", names[0])
    else:
        assert (version(server), names[1:], name) == ("launch", ["trl-policy-v3"], "trl-policy-v3")
    own = own_scores(trainer.model)
    assert max(gaps(trainer)) < NEAR
    assert (scores(server, model=name) - own).abs().mean() < NEAR < (launched - own).abs().mean() / 5


def test_an_adapter_is_not_put_on_the_weights_of_another_run(make):
    from peft import LoraConfig

    make().vllm_generation.sync_weights()
    with pytest.raises(RuntimeError, match=r"another run's weights \(trl-1\).*--fresh"):
        make(lora=LoraConfig(r=4, target_modules="all-linear")).train()


def test_rloo_trains_too(make, server):
    assert len(trained(make("RLOO")).rollouts) == 2 and version(server) == "trl-2"


def test_an_update_that_is_cut_short_is_never_served(make, server, monkeypatch):
    def cut_short():
        yield "model.norm.weight", torch.zeros_like(trainer.model.model.norm.weight)
        raise MemoryError

    monkeypatch.setattr("baton.trl._BUCKET_BYTES", 1)
    launched, trainer = scores(server), make()
    with pytest.raises(MemoryError):
        trainer.vllm_generation.vllm_client.update_named_params([], cut_short())
    assert version(server) == "launch" and torch.equal(scores(server), launched)
    trainer.vllm_generation.sync_weights()
    assert version(server) == "trl-2" and torch.equal(scores(server), launched)


def test_mistakes_are_named(make, server, monkeypatch):
    with pytest.raises(ValueError, match='vllm_mode="server"'), mock.patch.dict(os.environ):  # TRL sets RANK there
        make(vllm_mode="colocate")
    with pytest.raises(ValueError, match="no images"):
        make().vllm_generation.generate(prompts=[[1]], images=[["a picture"]], num_generations=1)
    with pytest.raises(Exception, match="needs a valid API key"):
        make(key=None)
    monkeypatch.setenv("BATON_API_KEY", API_KEY)
    with pytest.raises(Exception, match="needs the admin key"):
        make(key=None).train()
    assert version(server) == "launch"


def test_rounding_loses_no_step_however_small():
    from baton.trl import RoundedWeights

    plain, rounded = (torch.nn.Parameter(torch.linspace(0.5, 1, 64).bfloat16().float()) for _ in range(2))
    start, callback = plain.detach().clone(), RoundedWeights()
    optimizers = [torch.optim.AdamW([each], lr=1e-4) for each in (plain, rounded)]
    for step in range(50):
        plain.grad = rounded.grad = torch.ones(64)
        callback.on_pre_optimizer_step(optimizer=optimizers[1])
        for optimizer in optimizers:
            optimizer.step()
        callback.on_optimizer_step(optimizer=optimizers[1])
        assert torch.equal(rounded, plain.bfloat16().float()) and (step or torch.equal(rounded, start))
    assert (rounded != start).all()

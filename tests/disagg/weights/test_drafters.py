"""Updates of a drafter. Replies cannot tell drafters apart, so these tests count accepted drafts."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from disagg.weights.schema import Schema
from disagg.weights.sources import Launched, Sources
from disagg.weights.steps import Step
from disagg.weights.tensors import Writer, list_tensors
from engine.errors import LaunchError
from engine.request import SamplingParams
from engine.weights.drafter_tensors import STAGED
from tests.checkpoints import edit_config, random_weight
from tests.disagg.weights.support import load, ok, refused
from tests.disagg.weights.test_restarts import host, kill_all, port  # noqa: F401
from tests.disagg.weights.trainer import Remote, split, weights_of
from tests.engine.families.test_hybrids import predicting  # noqa: F401
from tests.engine.spec.test_nextn import DEPTH, glm, lone  # noqa: F401
from tests.engines import generate, running
from tests.fleet import Fleet
from tests.heads import DRAFTERS, Eagle3, drafter_settings
from tests.served import ALL_REMOTE, as_flags, served

STEPS = {"speculative_num_steps": 3}
JOBS = [
    (list(range(start, start + 40)), SamplingParams(max_new_tokens=24, logit_bias={5: 50, 6: 50, 7: 50}, seed=start))
    for start in range(20, 100, 20)
]


def changed(folder, target):
    """A copy with other tensors."""
    torch.manual_seed(7)
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.bin", "model*"))
    pickled = folder / "pytorch_model.bin"
    tensors = torch.load(pickled) if pickled.exists() else weights_of(folder)
    for name, each in tensors.items():
        if each.is_floating_point():
            tensors[name] = random_weight(name, *each.shape) / 2
    if "d2t" in tensors:  # another reduced vocabulary, without token 7
        tensors["d2t"] = torch.where(torch.arange(len(tensors["d2t"])) < 7, 0, 1)
    save_file(tensors, target / "model.safetensors")
    return target


def outcomes(engine):
    return [(reply.ids, reply.stats.accepted_tokens) for job in JOBS for reply in generate(engine, [job])]


def fresh(model, **settings):
    with running(model, **settings) as engine:
        return outcomes(engine)


def fleets(fleet):
    infos = [served(fleet, [job])[0] for job in JOBS]
    return [([row[1] for row in info["output_token_logprobs"]], info["spec_accept_token_num"]) for info in infos]


@pytest.mark.parametrize("name", [name for name in DRAFTERS if name != "NGRAM"])
@pytest.mark.slow_except("EAGLE3")
def test_an_engine_drafts_as_one_that_was_launched_with_the_update(name, target, tmp_path):
    settings, path = drafter_settings(name, tmp_path / "old") | STEPS, tmp_path / "update.safetensors"
    new, model = changed(tmp_path / "old", tmp_path / "new"), weights_of(target)
    expected = fresh(target, **settings | {"speculative_draft_model_path": str(new)})
    with running(target, **settings) as engine:
        assert outcomes(engine) != expected  # and the cache is full of the old drafter's pages
        wanted = engine.weights.drafter_tensors.shapes
        save_file(model | {STAGED + name: each for name, each in weights_of(new).items() if name in wanted}, path)
        engine.replace_weights(path, engine.weights.examine(path, lambda numbers: None), lambda: None)
        assert outcomes(engine) == expected
        save_file(model, path)
        with pytest.raises(LaunchError, match="needs its tensors too"):
            engine.weights.examine(path, lambda numbers: None)


@pytest.mark.slow
def test_a_saved_update_of_another_drafter_leaves_the_launched_one(target, tmp_path):
    Eagle3(tmp_path / "earlier")
    path, earlier = tmp_path / "update.safetensors", weights_of(tmp_path / "earlier")
    with running(target, **drafter_settings("DFLASH", tmp_path / "head") | STEPS) as engine:
        before, launched = outcomes(engine), engine.weights.identity
        for drafter in (earlier, {}):
            save_file(weights_of(target) | {STAGED + name: each for name, each in drafter.items()}, path)
            engine.replace_weights(path, engine.weights.examine(path, lambda numbers: None), lambda: None)
            assert outcomes(engine) == before
        assert engine.weights.identity == launched  # as that of a worker that joins now


@pytest.mark.slow
def test_prediction_layers_are_staged_under_their_own_names_fused_or_not(predicting, tmp_path):  # noqa: F811
    old, settings = predicting.folder, {"speculative_algorithm": "NEXTN"} | STEPS
    new, part = changed(old, tmp_path / "new"), shutil.copytree(old, tmp_path / "part")
    sent = {name: each for name, each in weights_of(new).items() if name.startswith(("mtp.fc", "mtp.layers.0.mlp"))}
    save_file(weights_of(old) | sent, part / "model.safetensors")
    if experts := sum(name.endswith("gate_proj.weight") and ".experts." in name for name in sent):
        at = "mtp.layers.0.mlp.experts."
        gate, up, down = (
            torch.stack([sent.pop(f"{at}{index}.{name}_proj.weight") for index in range(experts)])
            for name in ("gate", "up", "down")
        )
        sent |= {f"{at}gate_up_proj": torch.cat([gate, up], 1), f"{at}down_proj": down}
    save_file(sent, tmp_path / "sent.safetensors")
    with running(old, **settings) as engine:
        weights, before = engine.weights, outcomes(engine)
        schema = Schema(weights.shapes, engine.config, weights.drafter_tensors)
        sources = Sources(schema, Launched(str(old)), weights.identity, False, None)

        def commit(given, rest):
            (path := tmp_path / "staged.safetensors").write_bytes(b"")
            Writer(path, schema.shapes).finish(given | schema.remainder(given, rest))
            engine.replace_weights(path, weights.examine(path, lambda numbers: None), lambda: None)
            return outcomes(engine)

        stored = list_tensors(tmp_path / "sent.safetensors")
        given = {schema.staged_name(name, "all"): each for name, each in stored.items()}
        assert commit(given, sources.beside(given)) == fresh(part, **settings) != before
        assert commit({}, sources.from_disk(str(new), "all")) == fresh(new, **settings)


def test_a_drafters_tensors_after_a_whole_model_are_a_step_of_their_own():
    step = Step({"model"}, optional={"drafter"})
    step.add(["tied head"], None)
    assert step.is_blank
    step.add(["drafter"], None)
    assert not step.is_blank and step.ends_before(["drafter"], None)


@pytest.mark.slow
def test_a_head_is_updated_whole_or_in_part_and_stays_so(target, tmp_path, host, port):  # noqa: F811
    old, settings = tmp_path / "old", Eagle3(tmp_path / "old").flags | STEPS
    new, flags = changed(old, tmp_path / "new"), (*ALL_REMOTE, *port, *as_flags(settings))
    part = shutil.copytree(old, tmp_path / "part")
    save_file(weights_of(old) | {"lm_head.weight": weights_of(new)["lm_head.weight"]}, part / "model.safetensors")
    trained = changed(target, tmp_path / "trained")
    before, partly, after, both = (
        fresh(model, **settings | {"speculative_draft_model_path": str(head)})
        for model, head in ((target, old), (target, part), (target, new), (trained, new))
    )
    assert len({repr(each) for each in (before, partly, after, both)}) == 4

    def from_disk(folder):
        return fleet.post("/update_weights_from_disk", {"model_path": str(folder), "selector": "draft"})

    with Fleet(target, *flags, env=host) as fleet, Remote(fleet.url) as trainer:
        bad, tensors = shutil.copytree(new, tmp_path / "bad"), weights_of(new)
        for wrong, said in (
            ({"norm.weight": None}, "lacks 1 of the drafter's tensors, such as norm.weight"),
            ({"norm.weight": torch.full((48,), torch.nan)}, "not finite"),
            ({"norm.weight": torch.ones(49)}, "has shape [49]"),
            ({"extra.weight": torch.ones(1)}, "the drafter has no tensor extra.weight"),
            ({"d2t": tensors["d2t"] + 300}, "d2t does not map"),
        ):
            save_file(
                {name: each for name, each in (tensors | wrong).items() if each is not None}, bad / "model.safetensors"
            )
            refused(from_disk(bad), said, "default")
        save_file(tensors, bad / "model.safetensors")
        edit_config(bad, rope_theta=99.0)
        refused(from_disk(bad), "not the served drafter's", "default")
        refused(from_disk(target), "holds a whole model", "default")
        refused(fleet.post("/update_weights_from_disk", {"model_path": str(new)}), 'add selector: "draft"', "default")
        assert fleets(fleet) == before

        trainer.join()
        ok(fleet, "/begin_weight_update", {"selector": "draft"})  # the model has a tensor of this name too
        assert trainer.send(new, ["lm_head.weight"])[0] == 200
        ok(fleet, "/end_weight_update")
        assert fleets(fleet) == partly
        assert from_disk(new).status_code == 200
        assert fleets(fleet) == after
        shutil.rmtree(new)
        load(fleet, trained, "1")
        assert fleets(fleet) == both
        kill_all(fleet)
    with Fleet(target, *flags, env=host) as fleet:
        assert fleets(fleet) == both
    with Fleet(target, *port, "--prefill-workers", 0, env=host) as fleet:
        assert [[row[1] for row in info["output_token_logprobs"]] for info in served(fleet, JOBS)] == [
            ids for ids, _ in both
        ]
        refused(from_disk(old), "has no drafter", "1")
    other = drafter_settings("DFLASH", tmp_path / "other") | STEPS
    with Fleet(target, *port, "--prefill-workers", 0, *as_flags(other), env=host) as fleet:
        assert fleets(fleet) == fresh(trained, **other)
        load(fleet, target, "2")
        assert fleets(fleet) == fresh(target, **other)


@pytest.mark.slow
def test_prediction_layers_follow_their_checkpoint(lone, tmp_path, host, port):  # noqa: F811
    settings, layer = {"speculative_algorithm": "NEXTN"} | STEPS, f"model.layers.{DEPTH}."
    launched, new = shutil.copytree(lone, tmp_path / "launched"), changed(lone, tmp_path / "new")
    new_layer, without = shutil.copytree(lone, tmp_path / "layer"), shutil.copytree(lone, tmp_path / "without")
    save_file(
        {name: each for name, each in weights_of(lone).items() if layer not in name}, without / "model.safetensors"
    )
    save_file(
        weights_of(lone) | {name: each for name, each in weights_of(new).items() if layer in name},
        new_layer / "model.safetensors",
    )
    before, after, mixed = (fresh(folder, **settings) for folder in (lone, new, new_layer))
    assert before != after != mixed != before
    flags = "--prefill-workers", 0, "--tp-size", 2, *port, *as_flags(settings)
    with Fleet(launched, *flags, env=host) as fleet, Remote(fleet.url) as trainer:
        load(fleet, new, "1")
        assert fleets(fleet) == after
        load(fleet, without, "2")  # as transformers saves it
        assert fleets(fleet) == mixed
        trainer.join()
        names = sorted(weights_of(lone), key=lambda name: layer not in name)
        for bucket in split(names, 3):
            assert trainer.send(lone, bucket, weight_version="3")[0] == 200
        assert fleets(fleet) == before
        assert trainer.send(new, names, selector="draft")[0] == 200
        ok(fleet, "/end_weight_update")
        assert fleets(fleet) == mixed
        assert trainer.send(lone, names, selector="target", weight_version="4")[1]["weight_version"] == "4"
        assert fleets(fleet) == mixed
        load(fleet, new, "5")
        kill_all(fleet)
    shutil.copy(new / "model.safetensors", launched)  # a trainer may save over the launch checkpoint
    with Fleet(launched, *flags, env=host) as fleet:
        assert fleets(fleet) == after

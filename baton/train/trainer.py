"""A head in training: its steps, its checkpoint, and its published form."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from baton.train.batches import Batch, batches
from baton.train.corpus import Sample
from baton.train.folder import blaming, check_ids, reading, write_tensors
from baton.train.muon import Muon
from baton.train.students import Student
from baton.train.teacher import Distillation, Teacher, choose_vocabulary
from engine.families.config import load_config
from engine.machine.files import write_whole
from engine.spec.head_layout import FORMAT_VERSION
from engine.weights.checkpoint import Checkpoint

_MATRIX_RATE, _NORM_RATE = 0.04, 0.01
_WARM_UP_STEPS = 8
_FAST_STEPS = 100  # past these the rates ease off, so that one setting suits short jobs and long ones
_DECAYING_SHARE = 0.8  # the rates fall in a line to zero over this last part of the training


def product_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32


class Trainer:
    def __init__(
        self, kind: type[Student], target: Path, samples: Sequence[Sample], vocab_size: int | None, checkpoint: Path
    ) -> None:
        """Goes on from `checkpoint` if that exists."""
        config, self._samples, self._checkpoint = load_config(target), samples, checkpoint
        if resumes := checkpoint.exists():
            with reading(checkpoint) as saved:
                check_ids(vocabulary := saved["vocabulary"], config.vocab_size)
        else:
            vocabulary = choose_vocabulary(samples, config.vocab_size, vocab_size)
        self.teacher = Teacher(Checkpoint(target), config, vocabulary, product_dtype())
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.student = kind(self.teacher)
        weights = list(self.student.parameters())
        self._muon = Muon([each for each in weights if each.ndim == 2], self.teacher.dtype)
        self._adam = torch.optim.Adam([each for each in weights if each.ndim == 1], betas=(0.9, 0.95))
        self.steps = 0
        self.agreement = 0.0  # of first drafts with the target's best token, over recent steps
        if resumes:
            with blaming(checkpoint):
                self._restore(saved)
        else:
            self.student.calibrate(samples)

    def batches(self) -> Iterator[Batch]:
        # The optimizer's cost for each weight grows with the width, and the batch keeps it a small part of a step.
        width, longest = self.teacher.config.hidden_size, max(len(each.states) for each in self._samples)
        slots = max(min(5 * width, 8192), longest)
        return batches(self._samples, slots + -slots % 256, width, seed=self.steps)

    def step(self, batch: Batch, progress: float) -> None:
        """`progress` runs from 0 to 1 over the whole training."""
        loss, dtype = Distillation(self.teacher, batch), self.teacher.dtype
        self.student.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            self.student(batch, loss.judge)
        loss.backward()
        self.steps += 1
        self.agreement += (loss.agreement - self.agreement) / min(self.steps, 30)
        scale = min(self.steps / _WARM_UP_STEPS, 1, (_FAST_STEPS / self.steps) ** 0.25)
        scale *= min((1 - progress) / _DECAYING_SHARE, 1)
        if torch.nn.utils.clip_grad_norm_(self.student.parameters(), 1.0).isfinite():
            self._muon.step(scale * _MATRIX_RATE)
            self._adam.param_groups[0]["lr"] = scale * _NORM_RATE
            self._adam.step()

    def save(self) -> None:
        saved = {
            "vocabulary": self.teacher.vocabulary,
            "student": self.student.state_dict(),
            "adam": self._adam.state_dict(),
            "momenta": self._muon.momenta,
            "steps": self.steps,
            "agreement": self.agreement,
        }
        write_tensors(self._checkpoint, saved)

    def _restore(self, saved: dict[str, Any]) -> None:
        self.student.load_state_dict(saved["student"])
        self._adam.load_state_dict(self._adam.state_dict() | {"state": saved["adam"]["state"]})
        for vector, state in self._adam.state.items():  # Adam checks nothing until its next step
            state |= {key: torch.empty_like(vector).copy_(state[key]) for key in ("exp_avg", "exp_avg_sq")}
            state["step"] = torch.tensor(float(_count(state["step"])))
        for ours, theirs in zip(self._muon.momenta, saved["momenta"], strict=True):
            ours.copy_(theirs)
        self.steps, self.agreement = _count(saved["steps"]), float(saved["agreement"])

    def publish(self, folder: Path) -> None:
        (tensors, own_keys), shape, vocabulary = self.student.published(), self.student.config, self.teacher.vocabulary
        tensors = {name: each.bfloat16() if each.is_floating_point() else each for name, each in tensors.items()}
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
        config = own_keys | {
            "baton_head_version": FORMAT_VERSION,
            "torch_dtype": "bfloat16",
            "vocab_size": shape.vocab_size,
            "draft_vocab_size": len(vocabulary),
            "hidden_size": shape.hidden_size,
            "intermediate_size": shape.intermediate_size,
            "hidden_act": "silu",
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.heads,
            "head_dim": shape.head_dim,
            "rms_norm_eps": shape.eps,
            "rope_theta": shape.rope.theta,
            "max_position_embeddings": shape.max_positions,
            "tie_word_embeddings": False,
        }
        write_whole(folder / "model.safetensors", lambda path: path.write_bytes(save(tensors, {"format": "pt"})))
        write_whole(folder / "config.json", lambda path: path.write_text(json.dumps(config, indent=2) + "\n"))


def _count(saved: Any) -> int:
    if not 0 <= (count := int(saved)) < 2**62:
        raise ValueError
    return count

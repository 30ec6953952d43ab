"""STANDALONE: a whole, smaller model with the target's tokenizer."""

from pathlib import Path

from tokenizers import Tokenizer
from torch import Tensor

from engine.errors import LaunchError
from engine.families.config import load_config
from engine.layers.decoder import Decoder
from engine.parts.cache_layout import cache_layout
from engine.parts.naming import HEAD
from engine.parts.spec import ModelSpec
from engine.spec.chain import ChainDrafter, Stage
from engine.spec.drafter import Drafter, DrafterSource
from engine.weights.checkpoint import Checkpoint, OnRead
from engine.weights.drafter import DrafterWeights
from engine.weights.loader import Loader


class StandaloneSource(DrafterSource):
    def __init__(
        self, steps: int | None, folder: Path, target: ModelSpec, target_folder: Path, on_read: OnRead
    ) -> None:
        super().__init__(steps)
        self._folder, self._config = folder, load_config(folder)
        if cache_layout(self._config).state:
            raise LaunchError(
                "a model with recurrent layers cannot be a STANDALONE drafter, since its state cannot take drafts back;"
                " use one that has only attention, or --speculative-algorithm NEXTN or NGRAM"
            )
        self.checkpoints = [Checkpoint(folder, on_read)]
        self.page_width = self._config.page_width
        ours, theirs = _vocabulary(folder), _vocabulary(target_folder)
        if ours and theirs:
            # One of the two may have added tokens at the end; the rest must agree.
            differing = min((id for id in ours.keys() & theirs.keys() if ours[id] != theirs[id]), default=None)
            if differing is not None:
                raise LaunchError(
                    f"the draft model's vocabulary differs from the target's: token {differing} is"
                    f" {ours[differing]!r}, but the target's is {theirs[differing]!r}"
                )
        elif self._config.vocab_size != target.vocab_size:
            raise LaunchError(
                f"the draft model's vocabulary has {self._config.vocab_size} tokens, the target's {target.vocab_size}"
            )

    def load(self, target: Decoder) -> Drafter:
        space, vocab_size, (checkpoint,) = target.space, target.weights.config.vocab_size, self.checkpoints
        if not Loader(space.device, Checkpoint(self._folder), self._config).has_own_head:
            checkpoint.drop(lambda name: name == HEAD)  # so that its digest covers what an update must hold, no more
        loader = Loader(space.device, checkpoint, self._config)
        model = Decoder(space, loader.decoder(vocab_size))
        buffer = space.per_output(vocab_size)

        def logits() -> Tensor:
            model.project(buffer)
            return buffer

        stage = Stage(model.forward, logits)
        weights = DrafterWeights(loader, "model", self._config.arithmetic, (HEAD,))
        return ChainDrafter(space, weights, [stage], stage, self.floor)


def _vocabulary(folder: Path) -> dict[int, str]:
    path = folder / "tokenizer.json"
    if not path.exists():
        return {}
    try:
        return {id: token for token, id in Tokenizer.from_file(str(path)).get_vocab().items()}
    except Exception as error:  # tokenizers raises nothing narrower
        raise LaunchError(f"cannot read {path}: {error}") from None

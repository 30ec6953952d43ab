"""`LLM` and `AsyncLLM`, which differ only in how they wait."""

import asyncio
import os
import tempfile
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing, suppress
from queue import SimpleQueue
from typing import Any, Self

from tqdm import tqdm

from baton.library import errors, wire
from baton.library.arguments import Tensors, adapter, conversations_of, flags_of, generation, memory, prompts_of, update
from baton.library.connection import Connection
from baton.library.reply import Reply

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
PathName = str | os.PathLike[str]

_BAR_DELAY_SECONDS = 0.5  # a quick call draws no bar


class _Model:
    def __init__(self, model: PathName | None = None, *, use_tqdm: bool = True, **settings: Any) -> None:
        """`model` is a Hugging Face name or a folder. `settings` are the keys of a config file, or `config`."""
        self._use_tqdm = use_tqdm
        self._connection = Connection(flags_of({"model": model, **settings}))
        weakref.finalize(self, self._connection.close)  # also when Python exits

    def _bar(self, is_wanted: bool | None, **options: Any) -> "tqdm[Any]":
        hidden: Any = {} if (self._use_tqdm if is_wanted is None else is_wanted) else {"disable": True}
        return tqdm(dynamic_ncols=True, **options, **hidden)

    def _loading_bar(self) -> "tqdm[Any]":
        return self._bar(None, desc="Loading", total=1.0, leave=False, bar_format="{l_bar}{bar}| {elapsed}")

    def _replies_bar(self, use_tqdm: bool | None, prompts: int, options: Mapping[str, Any]) -> "tqdm[Any]":
        total = prompts * (n if isinstance(n := options.get("n"), int) else 1)
        is_wanted = use_tqdm if total > 1 else bool(use_tqdm)
        return self._bar(is_wanted, desc="Generating", total=total, unit=" replies", delay=_BAR_DELAY_SECONDS)


def _checked(news: wire.News) -> wire.News:
    if isinstance(news, wire.Failed):
        raise getattr(errors, news.kind)(news.message)
    return news


def _in_order(replies: list[Reply], is_lone: bool) -> Any:
    return replies[0] if is_lone and len(replies) == 1 else sorted(replies, key=lambda reply: reply.index)


class LLM(_Model):
    """A model with workers of its own, which end with `close`, a `with` block or this process. Threads may share it."""

    def __init__(self, model: PathName | None = None, *, use_tqdm: bool = True, **settings: Any) -> None:
        super().__init__(model, use_tqdm=use_tqdm, **settings)
        try:
            with self._loading_bar() as bar, closing(self._news(None)) as launch:
                for news in launch:
                    if isinstance(news, wire.Loading):
                        bar.update(news.fraction - bar.n)
                    elif isinstance(news, wire.Ready):
                        self._scratch = news.scratch
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def generate(self, prompts: Prompt | Iterable[Prompt], *, use_tqdm: bool | None = None, **options: Any) -> Any:
        """A `Reply` for a lone prompt, or a list of them in order. `options` are those of /v1/completions."""
        return self._gather(False, *prompts_of(prompts), options, use_tqdm)

    def chat(self, messages: Messages | Iterable[Messages], *, use_tqdm: bool | None = None, **options: Any) -> Any:
        """A `Reply` for a conversation, or a list for several. `options` are those of /v1/chat/completions."""
        return self._gather(True, *conversations_of(messages), options, use_tqdm)

    def stream_generate(self, prompts: Prompt | Iterable[Prompt], **options: Any) -> Generator[Reply]:
        """Each piece has what is new of one reply. Leaving the loop ends them."""
        return self._replies(generation(False, prompts_of(prompts)[0], options, is_streamed=True))

    def stream_chat(self, messages: Messages | Iterable[Messages], **options: Any) -> Generator[Reply]:
        return self._replies(generation(True, conversations_of(messages)[0], options, is_streamed=True))

    def update_weights(self, weights: Tensors | PathName, version: str | int | None = None) -> None:
        """Serves these tensors, beside any that they leave out, or the checkpoint at a path. All of it, or none."""
        list(self._news(None))  # raises if it is closed
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
            list(self._news(update(weights, version, folder)))

    def load_lora_adapter(self, lora_name: str, lora_path: PathName) -> None:
        """Calls pick it with `model=lora_name`. It replaces any of that name."""
        list(self._news(adapter(lora_name, lora_path or "")))

    def unload_lora_adapter(self, lora_name: str) -> None:
        list(self._news(adapter(lora_name, None)))

    def release_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        """Frees "weights", "kv_cache" or both, for a trainer on the same device. Open calls wait."""
        list(self._news(memory(True, tags)))

    def resume_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        list(self._news(memory(False, tags)))

    def _gather(self, is_chat: bool, inputs: list[Any], is_lone: bool, options: Any, use_tqdm: bool | None) -> Any:
        work, replies = generation(is_chat, inputs, options, is_streamed=False), []
        with self._replies_bar(use_tqdm, len(inputs), options) as bar, closing(self._replies(work)) as coming:
            for reply in coming:
                replies.append(reply)
                bar.update()
        return _in_order(replies, is_lone)

    def _replies(self, work: wire.Generate) -> Generator[Reply]:
        with closing(self._news(work)) as coming:
            yield from (reply for news in coming if isinstance(news, wire.Pieces) for reply in news.replies)

    def _news(self, work: wire.Work | None) -> Generator[wire.News]:
        queue: SimpleQueue[wire.News] = SimpleQueue()
        with self._connection.call(work, queue.put):
            while isinstance(news := _checked(queue.get()), wire.Loading | wire.Pieces):
                yield news
            yield news


class AsyncLLM(_Model):
    """`LLM` with `await`. It starts at once, and `async with` or the first call waits until it is ready."""

    async def __aenter__(self) -> Self:
        try:
            with self._loading_bar() as bar:
                await self._launch(bar)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self._connection.close)

    async def generate(
        self, prompts: Prompt | Iterable[Prompt], *, use_tqdm: bool | None = None, **options: Any
    ) -> Any:
        return await self._gather(False, *prompts_of(prompts), options, use_tqdm)

    async def chat(
        self, messages: Messages | Iterable[Messages], *, use_tqdm: bool | None = None, **options: Any
    ) -> Any:
        return await self._gather(True, *conversations_of(messages), options, use_tqdm)

    def stream_generate(self, prompts: Prompt | Iterable[Prompt], **options: Any) -> AsyncGenerator[Reply]:
        return self._replies(generation(False, prompts_of(prompts)[0], options, is_streamed=True))

    def stream_chat(self, messages: Messages | Iterable[Messages], **options: Any) -> AsyncGenerator[Reply]:
        return self._replies(generation(True, conversations_of(messages)[0], options, is_streamed=True))

    async def update_weights(self, weights: Tensors | PathName, version: str | int | None = None) -> None:
        with tempfile.TemporaryDirectory(dir=await self._launch(), ignore_cleanup_errors=True) as folder:
            await self._do(await asyncio.to_thread(update, weights, version, folder))

    async def load_lora_adapter(self, lora_name: str, lora_path: PathName) -> None:
        await self._do(adapter(lora_name, lora_path or ""))

    async def unload_lora_adapter(self, lora_name: str) -> None:
        await self._do(adapter(lora_name, None))

    async def release_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        await self._do(memory(True, tags))

    async def resume_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        await self._do(memory(False, tags))

    async def _do(self, work: wire.Work) -> None:
        async for _ in self._news(work):
            pass

    async def _launch(self, bar: "tqdm[Any] | None" = None) -> str:
        """Gives the host's scratch folder."""
        async for news in self._news(None):
            if bar is not None and isinstance(news, wire.Loading):
                bar.update(news.fraction - bar.n)
        assert isinstance(news, wire.Ready)
        return news.scratch

    async def _gather(
        self, is_chat: bool, inputs: list[Any], is_lone: bool, options: Any, use_tqdm: bool | None
    ) -> Any:
        work, replies = generation(is_chat, inputs, options, is_streamed=False), []
        with self._replies_bar(use_tqdm, len(inputs), options) as bar:
            async for reply in self._replies(work):
                replies.append(reply)
                bar.update()
        return _in_order(replies, is_lone)

    async def _replies(self, work: wire.Generate) -> AsyncGenerator[Reply]:
        async with aclosing(self._news(work)) as coming:
            async for news in coming:
                for reply in news.replies if isinstance(news, wire.Pieces) else ():
                    yield reply

    async def _news(self, work: wire.Work | None) -> AsyncGenerator[wire.News]:
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[wire.News]()

        def put(news: wire.News) -> None:
            with suppress(RuntimeError):  # its loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, news)

        with self._connection.call(work, put):
            while isinstance(news := _checked(await queue.get()), wire.Loading | wire.Pieces):
                yield news
            yield news

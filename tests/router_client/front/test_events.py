"""How the events of a stream are cut into writes."""

import asyncio
import json

import aiohttp
import pytest

from router_client import PromptInfo, ShardCallError, Token
from tests.router_client.front.scripted import ScriptedRouter, running


class Behind(ScriptedRouter):
    """All the tokens are there at once, as when the front has been busy."""

    async def generate(self, prompt, options, *, on_start):
        on_start(PromptInfo(len(prompt.ids), 0))
        for count in range(1, options.max_new_tokens):
            yield Token(5, f"{count} ", -0.5, False)
        if prompt.text == "fail":
            raise ShardCallError("The shard broke.")
        yield Token(5, "end", -0.5, False, "length")


async def writes(url, body):
    async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
        chunks = [chunk async for chunk in response.content.iter_chunks()]
    return sum(complete for _, complete in chunks), b"".join(data for data, _ in chunks).decode()


@pytest.mark.parametrize("prompt", ["go", "fail"])
def test_tokens_that_come_together_share_a_write_and_none_is_lost(toy_tokenizer, prompt):
    body = {"prompt": prompt, "max_tokens": 300, "stream": True}
    with running(Behind(toy_tokenizer)) as front:
        count, text = asyncio.run(writes(f"{front.url}/v1/completions", body))
    events = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
    texts = [json.loads(event)["choices"][0]["text"] for event in events[:299]]
    assert texts == [f"{count} " for count in range(1, 300)] and 1 < count < 10
    if prompt == "fail":
        assert [list(json.loads(event)) for event in events[299:]] == [["error"]]
    else:
        assert "end" in events[299] and events[300:] == ["[DONE]"]

"""A decode worker's engine, in this process."""

import asyncio

from splitserve.decode.policy import decode_policy
from splitserve.decode.speculative.setup import load_speculator
from splitserve.engine.logits_processor import LogitsProcessor, needs_logits_processor
from splitserve.engine.scheduling.policy import arrival_order
from splitserve.engine.startup.loading import load_model
from splitserve.grammar.compiler import backends
from splitserve.pretrained.tokenizer import Tokenizer


def generate(config, requests):
    """Each request's tokens. They run together."""
    tokenizer = Tokenizer(config.model)
    model = load_model(config, tokenizer.size)
    policy = decode_policy(model.config, arrival_order)
    able = backends(tokenizer, model.spec.vocabulary)
    engine = model.engine(policy, None, load_speculator(model, tokenizer))

    async def reply(request):
        events, tokens, matcher = asyncio.Queue(), [], None
        if grammar := request.grammar:
            backend = able[grammar.backend]
            matcher = backend.load(backend.compile(grammar)).new_matcher()
        logits_processor = (
            LogitsProcessor(request, matcher) if needs_logits_processor(request) else None
        )
        engine.submit(request, events.put_nowait, logits_processor=logits_processor)
        while not (tokens and tokens[-1].finish):
            tokens.append(await events.get())
            assert not isinstance(tokens[-1], Exception), tokens[-1]
        return tokens

    async def scenario():
        replies = asyncio.gather(*map(reply, requests))
        await asyncio.sleep(0)
        running = asyncio.create_task(engine.run())
        try:
            await asyncio.wait([replies, running], return_when=asyncio.FIRST_COMPLETED)
            return running.result() if running.done() else replies.result()
        finally:
            running.cancel()

    return asyncio.run(scenario())

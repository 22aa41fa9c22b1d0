import cog
from cog import AsyncConcatenateIterator, Input

from cog_llm import BasePredictor


class Predictor(BasePredictor):
    @cog.concurrent(max=64)
    @cog.streaming
    async def run(
        self, text: str, words: int = Input(description="About how long.", default=30, ge=5)
    ) -> AsyncConcatenateIterator[str]:
        prompt = f"Summarise this in {words} words:\n\n{' '.join(text.split())}"
        async for chunk in self.stream(prompt, temperature=0, max_tokens=words * 3):
            yield chunk.replace("\n", " ")

"""cog-triton's names for reading server-sent events."""

from httpx_sse import ServerSentEvent, SSEError

from cog_llm.engines.sse import receive_sse

__all__ = ["SSEError", "ServerSentEvent", "receive_sse"]

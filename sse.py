"""cog-triton's names for reading server-sent events."""

from cog_llm.engines.sse import ServerSentEvent, SSEError, receive_sse

__all__ = ["SSEError", "ServerSentEvent", "receive_sse"]

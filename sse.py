"""cog-triton's names for reading server-sent events."""

from cog_llm.system.sse import ServerSentEvent, SSEError, receive_sse

__all__ = ["SSEError", "ServerSentEvent", "receive_sse"]

"""The machine: processes, sockets, HTTP streams and the log. It knows nothing of models."""

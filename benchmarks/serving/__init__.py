"""What the serving section runs: the servers, the load on them, and the peer's app."""

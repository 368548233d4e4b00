"""Talks to NICs through rdma-core's libraries. Only the agent's child processes import this."""

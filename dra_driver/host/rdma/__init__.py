"""Talks to NICs through rdma-core's libraries. The agent's own process never loads them."""

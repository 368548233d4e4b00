"""The `rdma-dra` command: one thin module a subcommand."""

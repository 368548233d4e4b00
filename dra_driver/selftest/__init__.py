"""`kubectl rdma selftest`: real pods on two nodes, through each API, that write to each other."""

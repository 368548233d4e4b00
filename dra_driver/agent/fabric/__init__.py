"""The node's switch ports, its prober and its RdmaNode."""

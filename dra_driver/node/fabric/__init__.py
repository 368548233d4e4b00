"""The node's part in the fabric: its neighbours, its prober, and its RdmaNode."""

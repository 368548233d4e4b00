"""A seeded simulation of a cluster's probes. `python -m tests.simulation RUNS [FIRST_SEED]`.

The probers' state machine, the nodes' ReachabilityState and the detector are the product's. The
wires, the hosts, the API server and the clock are stand-ins.
"""

"""Sample hosts, a local control plane and a stand-in kubelet, for the demo and the tests."""

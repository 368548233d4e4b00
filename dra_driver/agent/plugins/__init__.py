"""The APIs that the agent serves to the kubelet and the container runtime."""

"""The container runtime's NRI API, over ttrpc."""

"""Diagnosis of a node, or of a pod from the inside. It changes nothing and needs no cluster."""

"""The controller's copy of the cluster, cut down to the fields that it uses."""

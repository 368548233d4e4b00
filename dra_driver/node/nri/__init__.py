"""The NRI plugin: what CDI and the device-plugin API cannot give a pod."""

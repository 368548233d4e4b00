"""The DRA API: publishing ResourceSlices, preparing claims and writing their status."""

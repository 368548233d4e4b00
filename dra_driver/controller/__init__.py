"""The cluster-wide reconciler. It reports and explains; no pod ever waits for it."""

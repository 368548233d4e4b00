"""Why a claim or a pod waits."""

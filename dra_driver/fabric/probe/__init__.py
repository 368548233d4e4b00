"""The probe protocol, and how its results show that a NIC is unreachable."""

"""Which switch each NIC is cabled to, and the blocks that follow from that."""

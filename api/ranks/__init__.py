"""What ranks compare and agree on."""

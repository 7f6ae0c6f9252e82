"""What generated code calls, and what connects it to torch: collectives, DTensors and autograd."""

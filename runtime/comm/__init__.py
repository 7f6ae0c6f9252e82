"""Moving tensors and messages between ranks."""

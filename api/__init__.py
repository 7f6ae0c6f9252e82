"""The public calls: the only place that wires the stages together."""

"""A sharded module's values on disk: checkpoints, `materialize` and `export`."""

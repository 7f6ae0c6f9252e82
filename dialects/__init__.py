"""The `sw` dialect: types, ops, the inference interface and the verifiers."""

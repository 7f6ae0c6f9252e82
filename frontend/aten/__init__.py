"""How ATen ops import: as the primitives of the dialect, or as opaque ops with a rule."""

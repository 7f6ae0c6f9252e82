"""Bounds on what is read from files. Each is far above real use, and keeps hostile input quick to refuse."""

MAX_RANK = 64
MAX_ELEMENTS = 1 << 63
MAX_MESH_AXES = 8
MAX_MESH_RANKS = 1 << 24
MAX_MICROBATCHES = 4096
# Of a job whose mesh is searched for.
MAX_SEARCHED_RANKS = 1 << 17
MAX_GLOBAL_ROWS = 1 << 24
# Of brackets, within one type or one op's parameters.
MAX_NESTING = 64
# Of a symbolic size, once it is multiplied out.
MAX_TERMS = 1024
# Of an alias, with the aliases in it written out.
MAX_ALIAS_CHARACTERS = 4096
MAX_INTEGER_BITS = 128
MAX_MLIR_BYTES = 256 << 20
MAX_JSON_BYTES = 64 << 20
MAX_PLAN_PARAMETERS = 1_000_000

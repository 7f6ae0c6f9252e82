"""Finding, compiling and calling programs; the cache; dumps."""

"""Pipeline parallelism: where the stages begin, which ops they have, and in which order they run."""

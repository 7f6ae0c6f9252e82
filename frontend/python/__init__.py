"""The Python state around a graph: what a call reads is guarded, and what it writes is replayed."""

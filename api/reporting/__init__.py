"""The report that `explain` returns, as text and as HTML."""

"""`adapt`, and what it puts into Hugging Face's trainers. Only `adapt` imports without those libraries."""

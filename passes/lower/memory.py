def keep_bytes_within(memory, func, lowering):
    raise NotImplementedError

"""Random fusible programs equal eager, on every schedule, and never touch memory outside their tensors."""

import fusible


def test_random_programs_equal_eager_and_compile():
    by_schedule = {}
    for seed in range(80):
        try:
            by_schedule.update(
                {kernel.schedule: (kernel, call) for kernel, call in fusible.check_variant(seed)}
            )
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    pointwise, along_rows = {"flat", "tiled", "transposed"}, {"rows", "looped"}
    along_columns = {"columns", "split_columns", "split_transposed", "rows_and_columns"}
    assert set(by_schedule) == pointwise | along_rows | along_columns
    for kernel, call in by_schedule.values():
        assert kernel.compile("sm_90", call).asm["cubin"]

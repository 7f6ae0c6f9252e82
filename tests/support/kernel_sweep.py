"""A longer run of the kernels' property test. Its arguments are `[FIRST] [COUNT] [TARGET]`.

With a target such as sm_90, each kernel that ran is compiled too.
"""

import sys
import traceback

import fusible


def main(first="1000", count="1000", target=None):
    failed = []
    for seed in range(int(first), int(first) + int(count)):
        try:
            launches = fusible.check_variant(seed)
            for kernel, call in launches if target else ():
                kernel.compile(target, call)
        except Exception:
            failed.append(seed)
            print(f"seed {seed}:\n{traceback.format_exc(limit=-2)}", flush=True)
    print(f"{len(failed)} of {count} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

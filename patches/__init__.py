"""Everything that changes Python, torch or Triton while the program runs. `docs/patches.md` lists it.

Each function imports what it patches, since `shardwright-opt` runs without torch, and ATen without Triton.
"""

from .kernels import TRITON_LOCK, interpreted_triton
from .python import (
    add_module_finder,
    ignored_warning,
    paused_gc,
    prepend_import_path,
    profile_hook,
    redirected_imports,
    redirected_logging,
    redirected_print,
    register_source,
    shadowed_builtins,
    unfreeze_gc,
)
from .tracing import disguised_fakes, observed_fakes, observed_modules, redirected_symbols, unfused_rnns
from .training import (
    allow_foreach,
    allow_loading,
    before_optimizer_loads,
    before_optimizer_steps,
    dispatch_to_subclasses,
    intercept_gradient_requests,
    override_dtensor_op,
    override_swap,
    shorten_updates,
)

__all__ = [
    "TRITON_LOCK",
    "add_module_finder",
    "allow_foreach",
    "allow_loading",
    "before_optimizer_loads",
    "before_optimizer_steps",
    "disguised_fakes",
    "dispatch_to_subclasses",
    "ignored_warning",
    "intercept_gradient_requests",
    "interpreted_triton",
    "observed_fakes",
    "observed_modules",
    "override_dtensor_op",
    "override_swap",
    "paused_gc",
    "prepend_import_path",
    "profile_hook",
    "redirected_imports",
    "redirected_logging",
    "redirected_print",
    "redirected_symbols",
    "register_source",
    "shadowed_builtins",
    "shorten_updates",
    "unfreeze_gc",
    "unfused_rnns",
]

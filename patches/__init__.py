"""Everything that changes Python, torch or Triton while the program runs. `docs/patches.md` lists it.

Each function imports what it patches, since `shardwright-opt` runs without torch, and ATen without Triton.
"""

from .kernels import TRITON_LOCK, default_triton_cache, interpreted_triton, restored_warnings
from .python import (
    add_module_finder,
    handle_interrupts,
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
from .tracing import (
    disguised_fakes,
    intercepted_calls,
    observed_fakes,
    observed_modules,
    redirected_floats,
    redirected_symbols,
    replaced_fake_methods,
    uncompiled_operators,
    unfused_rnns,
)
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
    "default_triton_cache",
    "disguised_fakes",
    "dispatch_to_subclasses",
    "handle_interrupts",
    "ignored_warning",
    "intercept_gradient_requests",
    "intercepted_calls",
    "interpreted_triton",
    "observed_fakes",
    "observed_modules",
    "override_dtensor_op",
    "override_swap",
    "paused_gc",
    "prepend_import_path",
    "profile_hook",
    "redirected_floats",
    "redirected_imports",
    "redirected_logging",
    "redirected_print",
    "redirected_symbols",
    "register_source",
    "replaced_fake_methods",
    "restored_warnings",
    "shadowed_builtins",
    "shorten_updates",
    "uncompiled_operators",
    "unfreeze_gc",
    "unfused_rnns",
]

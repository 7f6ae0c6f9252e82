"""Keeps transformers from adding one more hook to the embeddings each time that checkpointing is enabled.

TRL turns it off and on in every step, and a new hook compiles anew.
"""

from typing import Any

from torch import nn

from ..methods import stand_in_for_method

_METHOD, _HANDLES = "enable_input_require_grads", "_require_grads_hooks"


class InputHooksOnce:
    """Stands in for the method, and removes each hook that it adds where its earlier one still is."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self) -> None:
        live = [h for h in getattr(self.module, _HANDLES, ()) if h.id in (h.hooks_dict_ref() or ())]
        earlier = {id(handle.hooks_dict_ref()): handle for handle in live}
        getattr(type(self.module), _METHOD)(self.module)
        handles = getattr(self.module, _HANDLES, [])
        for index, handle in enumerate(handles):
            if (first := earlier.get(id(handle.hooks_dict_ref()), handle)) is not handle:
                handle.remove()
                handles[index] = first


def add_input_hooks_once(root: nn.Module) -> None:
    stand_in_for_method(root, _METHOD, InputHooksOnce)

"""Tells whether PyTorch is tracing or transforming the current thread's calls.

recurc launches kernels directly where it can, since that is faster than the dispatcher. But such a
launch is invisible to PyTorch: a tracer would record only the `torch.empty` of each output. So a
call that is being observed must go through the custom ops.
"""

import torch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality


def _has_function_mode() -> bool:
    """Whether a function mode is on, apart from the harmless one of `torch.set_default_device`."""
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


def is_observed() -> bool:
    """Whether PyTorch is tracing or transforming calls, and so has to see each one."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or (torch._C._len_torch_function_stack() and _has_function_mode())
        or torch._C._get_tracing_state()
        or may_have_tangents()
    )


def may_have_tangents() -> bool:
    """Whether forward-mode AD may be running: in a dual level, or in a transform of torch.func."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def records_gradients() -> bool:
    """Whether an op of PyTorch would now add itself to the autograd graph.

    Grad mode alone does not say. It can be turned on in inference mode, or in the implementation of
    another op, and the dispatcher still skips autograd there.
    """
    if not torch.is_grad_enabled():
        return False
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD)


def is_recorded() -> bool:
    """Whether make_fx or torch.export is building a graph of this thread's calls."""
    proxy = torch._C._TorchDispatchModeKey.PROXY
    if torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH):
        return torch._ops._get_dispatch_mode_pre_dispatch(proxy) is not None
    return torch._C._get_dispatch_mode(proxy) is not None

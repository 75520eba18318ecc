"""What a GPU would be asked to do, counted without one."""

from torch.utils._python_dispatch import TorchDispatchMode


class _Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.figures = {"operations": 0, "views": 0, "waits": 0}

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        tensors = [each for each in arguments if hasattr(each, "is_cpu") and each.ndim]
        is_upload = getattr(result, "is_meta", False) and any(each.is_cpu for each in tensors)
        self.figures["operations"] += 1
        self.figures["views"] += operation.is_view
        self.figures["waits"] += is_upload and not (options or {}).get("non_blocking")
        return result


def counted(action):
    """Of an action on the meta device, which stands for the GPU. Reading anything back from there raises an error."""
    with _Counter() as counter:
        action()
    return counter.figures

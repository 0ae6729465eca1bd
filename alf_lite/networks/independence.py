"""Whether the rows of a batch affect one another, which decides if batches may be merged or padded."""

from torch import nn

from alf_lite.core.record import is_hooked, member_type
from alf_lite.core.registry import STOCK_TYPES, is_known

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def treats_rows_alone(module: nn.Module) -> bool:
    """Whether each row of the output is known to depend on that row of the input alone."""
    nodes = list(module.modules())
    return all(map(_alone, nodes, [module, *nodes]))


def _alone(node: nn.Module, previous: nn.Module) -> bool:
    kind, state = member_type(node), vars(node)
    if is_hooked(node) or not is_known(node) or (node.training and "running_mean" in node._buffers):
        return False
    if kind in _BATCH_NORMS:
        return bool(state["track_running_stats"])
    if kind in STOCK_TYPES:
        dim = state.get("dim", state.get("start_dim", 1)) or 0
        off_batch = dim > 0 or (dim == -1 and "weight" in previous._parameters)  # otherwise the input may be [B]
        return off_batch and not state.get("scale_grad_by_freq") and state.get("batch_first", True)
    return True

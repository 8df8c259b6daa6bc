"""The parts of a model that training changes."""

from torch import Tensor, nn

_STATISTICS = ('.running_mean', '.running_var')


def learning_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {name: own for name, own in model.named_parameters() if own.requires_grad}


def learning_state(model: nn.Module) -> dict[str, Tensor]:
    """Those parameters and BatchNorm's statistics, and not copies of them."""
    parameters = {name: own.detach() for name, own in learning_parameters(model).items()}
    return parameters | {name: own for name, own in model.named_buffers() if name.endswith(_STATISTICS)}


def fix_statistics(model: nn.Module) -> None:
    """Has BatchNorm use the statistics that it predicts with, until ``train`` is called again."""
    for module in model.modules():
        if getattr(module, 'track_running_stats', False):
            module.eval()

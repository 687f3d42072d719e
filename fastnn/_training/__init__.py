"""One epoch loop and one early stopping, for every front end that trains a graph."""

from fastnn._training.early_stopping import EarlyStopping
from fastnn._training.evaluation import compute_mean_loss
from fastnn._training.loop import EpochLoop
from fastnn._training.losses import Loss
from fastnn._training.model import TrainableModel
from fastnn._training.optimizer import OptimizerOptions
from fastnn._training.parameters import ParameterStore
from fastnn._training.progress import open_progress_bar
from fastnn._training.trainer import Trainer

__all__ = [
    "EarlyStopping",
    "EpochLoop",
    "Loss",
    "OptimizerOptions",
    "ParameterStore",
    "TrainableModel",
    "Trainer",
    "compute_mean_loss",
    "open_progress_bar",
]

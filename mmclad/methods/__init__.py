"""The continual methods. docs/extending.md shows how to write another."""

from mmclad.datasets.samplers import TrainingData
from mmclad.methods.base import Batch, HeldOut, Method, RunContext, Task

__all__ = ['Batch', 'HeldOut', 'Method', 'RunContext', 'Task', 'TrainingData']

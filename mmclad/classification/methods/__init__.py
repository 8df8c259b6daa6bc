"""The parts that online methods are made of. docs/clad.md describes them."""

from mmclad.classification.methods.base import Sample, Step, StreamBatch, StreamMethod, StreamRun

__all__ = ['Sample', 'Step', 'StreamBatch', 'StreamMethod', 'StreamRun']

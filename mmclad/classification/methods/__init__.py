"""The parts that online methods are made of. docs/classification.md describes them."""

from mmclad.classification.methods.base import Sample, Step, StreamBatch, StreamMethod, StreamRun

__all__ = ['Batch', 'Sample', 'Step', 'StreamBatch', 'StreamMethod', 'StreamRun']

Batch = StreamBatch  # its released name

"""Exports a detector as one ONNX graph from pixels to boxes, and checks the graph in onnxruntime."""

import os

# onnxruntime reads this when it is loaded. Its telemetry would write a device id into the user's home folder.
os.environ['ORT_DISABLE_TELEMETRY'] = '1'

"""Faster and Cascade R-CNN's training step for all images at once, in shapes that the host knows beforehand.

Tensors have a row for each image, and a mask tells boxes from padding. So the host need not wait for the device to
learn how many boxes were matched, drawn or kept. ``uncovered_part`` says which models this leaves out.
"""

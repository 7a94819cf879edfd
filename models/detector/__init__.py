"""Gaussian Faster R-CNN with a Probabilistic Teacher (Chen et al., ICML 2022).

Shapes: B images, N anchors or proposals, G boxes an image, K classes; background is class K.
Everything is padded to fixed shapes and masked, so a step does not wait for the device.
"""

TASK_NAME = "detection"

"""Dynamic attention: a site weighs more if its model makes the target's clusters tighter."""

import math

import numpy as np
import torch
from scipy.cluster.vq import kmeans, vq
from scipy.spatial.distance import pdist
from torch.nn import functional

from fedsilo_core.seeds import generator
from fedsilo_core.wire import Tensors
from models.roles import load_tensors
from strategies.base import Workspace
from strategies.target_statistics import adapt_statistics

_RESTARTS = 20


def target_gap(work: Workspace, tensors: Tensors, images: int, clusters: int) -> float:
    """The gap statistic of one model. Every model meets the same images and k-means seed."""
    load_tensors(work.model, tensors)
    # Or the statistic would mostly tell how far a site's lighting is from the target's.
    adapt_statistics(work, work.model, images)
    with torch.no_grad(), work.autocast():
        batches = work.target_batches(images, "fada")
        features = torch.cat([work.task.features(work.model, batch) for batch in batches])
    if not features.isfinite().all():
        return math.inf
    # Centred and of length 1, or a model would win by shrinking or shifting its features.
    features = features.cpu().double()
    points = functional.normalize(features - features.mean(0)).numpy()
    count = max(min(clusters, len(points) // 2), 1)
    centres, _ = kmeans(points, count, _RESTARTS, seed=generator(work.seed, "k-means"))
    return gap_statistic(points, vq(points, centres)[0])


def gap_statistic(points: np.ndarray, labels: np.ndarray) -> float:
    """I = Σᵣ 1/(2nᵣ) Σ ‖a − b‖ over the ordered pairs a, b of cluster r."""
    clusters = (points[labels == label] for label in np.unique(labels))
    return math.fsum(pdist(cluster).sum() / len(cluster) for cluster in clusters)


def gain(before: float, after: float) -> float:
    """The share by which I fell, at least −1.

    Features that are all alike or not finite have no clusters, and earn the least.
    """
    if not 0 < after < math.inf:
        return -1.0
    return max(1 - after / before, -1.0) if 0 < before < math.inf else 0.0

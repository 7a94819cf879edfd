"""The one image reader, for training and prediction alike."""

from data.images.folders import find_images, read_unlabelled
from data.images.header import UnreadableImage
from data.images.reader import image_size, read_image
from data.images.store import ImageStore

__all__ = [
    "ImageStore",
    "UnreadableImage",
    "find_images",
    "image_size",
    "read_image",
    "read_unlabelled",
]

"""Makes the unlabelled target: a folder of links to BDD100K's daytime training images.

python link_daytime.py data/bdd100k/labels/bdd100k_labels_images_train.json data/bdd100k/daytime
"""

import sys
from pathlib import Path

from data.boxes.formats import read_boxes
from data.dataset import Source

labels, folder = (Path(argument).absolute() for argument in sys.argv[1:])
samples = read_boxes(Source(path=labels, where={"timeofday": "daytime"}), (), {}).samples
folder.mkdir(parents=True, exist_ok=True)
for sample in samples:
    if not (link := folder / sample.path.name).is_symlink():
        link.symlink_to(sample.path)
print(f"{len(samples)} images in {folder}")

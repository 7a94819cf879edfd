from PIL import Image

from data.dataset import Sample
from data.images import ImageStore


def test_the_store_stays_within_its_budget(tmp_path):
    samples = [Sample(tmp_path / f"{n}.png", "") for n in range(3)]
    for n, sample in enumerate(samples):
        Image.new("L", (10, 10), n).save(sample.path)
    decoded = []
    store = ImageStore(lambda image: decoded.append(int(image.max())) or image, budget=600)
    for n in (0, 1, 0, 2, 0, 1):
        assert store.load([samples[n]])[0].max() == n
    assert decoded == [0, 1, 2, 1]

import torch

from models.captioner.pictures import augment, square, with_report


def test_a_radiograph_is_never_mirrored_or_turned():
    image = torch.zeros(3, 60, 100, dtype=torch.uint8)
    image[:, 15:25, 20:35] = 255  # a mark in the upper left
    torch.manual_seed(0)

    views = augment(square(image, 32).float().expand(64, -1, -1, -1), 1.0)

    marks = views[:, 0] > 150
    assert marks[:, :16, :16].flatten(1).any(1).all()
    assert not marks[:, :, 18:].any()
    assert not marks[:, 18:].any()
    assert len(views.unique(dim=0)) == 64


def test_a_long_report_fits_under_its_image():
    image = torch.zeros(3, 48, 96, dtype=torch.uint8)
    short, long = (with_report(image, "No pleural effusion. " * n) for n in (1, 30))

    assert long.height > short.height > short.width // 2
    assert long.crop((0, long.width // 2, *long.size)).convert("L").getextrema()[0] < 50
    for edge in ((long.width - 4, long.width // 2), (0, long.height - 4)):
        assert long.crop((*edge, *long.size)).convert("L").getextrema() == (255, 255)

"""Exports a model of `models`, and holds the file to eager."""

import d2trace
from tests.own_code.models import built, spots
from tests.parity import assert_same


def exported(cls, folder, format="graphmodule", samples=(3,), **options):
    model, images = built(cls), [spots(count) for count in samples]
    return model, d2trace.export(model, folder, format=format, sample_images=images, **options)


def counts_found(model, folder, counts):
    """For an image with each count of spots: how many detections the file and eager agree on."""
    predictor = d2trace.load(folder, trust_code=True)
    return [assert_same(model, spots(count), predictor(spots(count))) for count in counts]

"""Exports a model of `models`, and holds the file to eager."""

import d2trace
from tests.capture.own_code.models import built, spots
from tests.parity import as_predictor, assert_same


def exported(cls, folder, format="graphmodule", samples=(3,), **options):
    model, images = built(cls), [spots(count) for count in samples]
    return model, d2trace.export(model, folder, format=format, sample_images=images, **options)


def counts_found(model, folder, counts):
    """For an image with each count of spots: how many detections the file and eager agree on."""
    predictor = d2trace.load(folder, trust_code=True)
    return [assert_same(model, spots(count), predictor(spots(count))) for count in counts]


def counts_traced(model, counts, sizes=((48, 64),)):
    """As `counts_found`, for a graph that is not verified, so that capture alone must be right."""
    predictor = as_predictor(d2trace.trace(model))
    images = [spots(count, *size) for size in sizes for count in counts]
    return [assert_same(model, image, predictor(image)) for image in images]

"""COCO's files: annotations in, results out."""

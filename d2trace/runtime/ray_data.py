"""The documented import path of `predict_on_ray`."""

from d2trace.bulk.ray_data import predict_on_ray

__all__ = ["predict_on_ray"]

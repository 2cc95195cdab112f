"""Shape inference, which `scheduler.passes.shapes` defines."""

from scheduler.passes.shapes.inference import LARGE, SMALL, OpenSizes, ShapeInference
from scheduler.passes.shapes.inference import InferredGraph as Sized

__all__ = ["LARGE", "SMALL", "OpenSizes", "Sized", "Sizer"]


class Sizer(ShapeInference):
    size = ShapeInference.infer

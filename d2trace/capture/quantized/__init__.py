"""Models that bring their own int8 scales, from quantization-aware training or calibration.

Capture sees every kind in one form: float layers, with torch's two `fake_quantize` operators
wherever the model rounds. A format may then store those as real integers.
"""

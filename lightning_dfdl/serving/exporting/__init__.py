"""One ONNX file from a wrapped model. It is kept only if it answers as Python does."""

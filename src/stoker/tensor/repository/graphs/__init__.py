"""ONNX and OpenVINO models, on OpenVINO or on ONNX Runtime."""

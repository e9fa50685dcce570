"""What an mjlab run says of its controller: in its ONNX file, and in the config beside that."""

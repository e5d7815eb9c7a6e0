"""Models and weights in safetensors files."""

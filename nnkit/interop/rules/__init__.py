"""The rules that translate PyTorch's operators into layers. Importing a file registers its rules."""

from nnkit.interop.rules import arithmetic, attention, linear, normalization, recurrent, spatial

__all__ = ["arithmetic", "attention", "linear", "normalization", "recurrent", "spatial"]

"""The builder: layers and combinators."""

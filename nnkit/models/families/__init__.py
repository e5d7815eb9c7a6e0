"""A file for each family of models, and the parts that families share."""

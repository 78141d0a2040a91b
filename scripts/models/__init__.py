"""Generates rules/models/ from the installed libraries. gradlint/core/models.py gives the format.

`make models` builds every model on the meta device, without weights or network, and writes the folder of each
release that the two test environments have installed. After changing a pin, delete the old release's folder.
If a model's default config cannot be built, give it keywords in configs.toml.

tests/facts/ rebuilds sample families and compares them with the stored ones. It also compares trees with
`named_modules()` and `named_parameters()`, and words with models that are built from other configs.
"""

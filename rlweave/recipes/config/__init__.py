"""The settings of a run: option groups, presets and TOML files."""

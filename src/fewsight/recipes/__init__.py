"""Settings as TOML files."""

"""From a config, and the project that it belongs to, to settings that build a model."""

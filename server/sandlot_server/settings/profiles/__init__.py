"""Named session settings, with prompt templates and examples."""

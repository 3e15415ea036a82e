"""Apps: known by metadata document, by dynamic registration, or added by the operator."""

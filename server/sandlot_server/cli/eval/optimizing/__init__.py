"""`sandlot eval --optimize`: better instructions and examples for a profile, from its failed trials."""
